"""One group of Ray Train workers. The driver, not Ray Train, decides about restarts."""

import contextlib
import logging
import tempfile
import threading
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


class WorkerGroup(threading.Thread):
    """Runs `TorchTrainer.fit`."""

    def __init__(self, config: AttemptConfig, args: WorkerArgs, resources: WorkerResources) -> None:
        super().__init__(daemon=True)
        self._config, self._args, self._resources = config, args, resources
        self._group_name = f"headrace-{uuid.uuid4().hex}"
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
                self._trainer(scratch).fit()
        except Exception as error:
            self.error = error

    def stop(self, gently: bool, has_started: bool, is_last: bool = False) -> None:
        """Removing their placement group ends the workers, whatever they are stuck in.

        With `is_last` no attempt follows, so Ray Train is not waited for if it hangs.
        """
        self.join(_EXIT_SECONDS if gently else 0)
        deadline = time.monotonic() + (_EXIT_SECONDS if is_last else _KILL_SECONDS)
        while True:
            with contextlib.suppress(ValueError):  # it is gone, or has not been made yet
                remove_placement_group(get_placement_group(self._group_name))
                if not has_started:  # Ray Train may wait on for workers that can no longer come
                    deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
            if not self.is_alive() or time.monotonic() > deadline:
                return
            self.join(0.2)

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
