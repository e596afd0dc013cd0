"""One group of Ray Train workers. The driver, not Ray Train, decides about restarts."""

import contextlib
import logging
import tempfile
import time
import uuid
from typing import Any

import ray
from ray.util.placement_group import get_placement_group, remove_placement_group

from headrace.pipeline.train.attempt_config import AttemptConfig
from headrace.pipeline.train.driver.placement import WorkerResources
from headrace.pipeline.train.gpu_settings import gpu_environment
from headrace.pipeline.train.worker.entry import WorkerArgs, run_worker, set_up_process

_EXIT_SECONDS = 5.0
_KILL_SECONDS = 45.0
_HOLD_SECONDS = 600.0


class WorkerGroup:
    """Starts a `TorchTrainer`, watches its controller, and ends both."""

    def __init__(self, config: AttemptConfig, args: WorkerArgs, resources: WorkerResources) -> None:
        self._config, self._args, self._resources = config, args, resources
        self._group_name = f"headrace-{uuid.uuid4().hex}"

    def start(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True)
        self._controller = self._trainer(self._scratch.name).start()
        self._running = self._controller.run.remote()

    def has_ended(self, within_seconds: float = 0) -> bool:
        return bool(ray.wait([self._running], timeout=within_seconds)[0])

    def error(self) -> BaseException | None:
        """Why it has ended."""
        try:
            ray.get(self._running)
            error: BaseException | None = ray.get(
                self._controller.get_training_failed_error.remote(), timeout=_KILL_SECONDS
            )
        except ray.exceptions.RayError as lost:
            return lost
        return error

    def stop(self, gently: bool, has_started: bool) -> None:
        """Removing their placement group ends the workers, whatever they are stuck in."""
        if gently:
            self.has_ended(_EXIT_SECONDS)
        self._remove_placement_group()
        if has_started:  # or Ray Train may wait for good on workers that can no longer come
            self.has_ended(_KILL_SECONDS)
        ray.kill(self._controller)
        # Until it is dead, it may still make its placement group.
        self.has_ended(_KILL_SECONDS)
        self._remove_placement_group()
        self._scratch.cleanup()

    def _remove_placement_group(self) -> None:
        with contextlib.suppress(ValueError):  # it is gone, or has not been made yet
            remove_placement_group(get_placement_group(self._group_name))

    def _trainer(self, scratch: str) -> Any:
        from ray.train import FailureConfig, RunConfig
        from ray.train.torch import TorchConfig

        from headrace.pipeline.train.patches.ray_train import LeanTrainer

        logging.getLogger("ray.train").setLevel(logging.WARNING)
        recipe, layout, args = self._config.recipe, self._config.layout, self._args

        # A closure and not `train_loop_config`, which Ray shows in its dashboard.
        def train_on_worker() -> None:
            run_worker(args)

        def hold_survivors(dead: list[int], details: str) -> None:
            deadline = time.monotonic() + _HOLD_SECONDS
            with contextlib.suppress(ray.exceptions.RayError):  # the driver has gone
                while time.monotonic() < deadline:
                    if ray.get(args.relay.report_deaths.remote(dead, details), timeout=30):
                        return
                    dead = []
                    time.sleep(0.1)

        gpu, timeout = layout.device == "cuda", self._config.collective_timeout.total_seconds()
        return LeanTrainer(
            train_on_worker,
            set_up=lambda: set_up_process(args.environment),
            group_name=self._group_name,
            on_death=hold_survivors if self._config.saves_in_emergency else None,
            torch_config=TorchConfig(backend="nccl" if gpu else "gloo", timeout_s=int(timeout)),
            scaling_config=self._resources.scaling_config(layout.workers),
            run_config=RunConfig(
                name=f"{recipe.name}-{self._config.attempt_id}",
                storage_path=scratch,
                worker_runtime_env={"env_vars": gpu_environment()} if gpu else None,
                failure_config=FailureConfig(
                    max_failures=0, max_preemption_failures=0, controller_failure_limit=0
                ),
            ),
        )
