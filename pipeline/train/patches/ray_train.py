"""Ray Train's `TorchTrainer`, changed through its private callbacks and methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.train import Result
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.worker_group import worker_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

OnDeath = Callable[[list[int], str], None]


class _WorkerSetup(WorkerGroupCallback):
    """Runs in Ray Train's controller, which is a process of its own for each `fit`."""

    def __init__(
        self, set_up: Callable[[], None], group_name: str, on_death: OnDeath | None
    ) -> None:
        self._set_up, self._group_name, self._on_death = set_up, group_name, on_death

    def before_worker_group_start(self, context: Any) -> None:
        # Ray Train gives its placement group no name, so it could not be told from any other.
        worker_group.placement_group = partial(ray.util.placement_group, name=self._group_name)

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[None]]:
        ray.get([worker.execute_async(self._set_up) for worker in workers])
        return {"dataset_shard_provider": [None] * len(workers)}  # `DatasetsCallback` gave this

    def after_worker_group_poll_status(self, status: Any) -> None:
        if self._on_death and status.errors:
            self._on_death(sorted(status.errors), str(status.get_worker_group_error()))


class LeanTrainer(TorchTrainer):
    """Leaves out two helper processes, which each add seconds to a restart.

    The batch server brings the data, and the driver removes the placement group.
    """

    def __init__(
        self,
        *arguments: Any,
        set_up: Callable[[], None],
        group_name: str,
        on_death: OnDeath | None = None,
        **options: Any,
    ) -> None:
        """`set_up` runs on each worker before its process group is made. Ray has no such hook.

        `on_death` gets the dead ranks and Ray's words. The others are killed once it returns.
        """
        self._setup = _WorkerSetup(set_up, group_name, on_death)
        super().__init__(*arguments, **options)

    def start(self) -> Any:
        """`fit` without its wait. Returns the controller, whose `run` does the training.

        A blocked `fit` cannot be ended, and `ray.shutdown` under it can crash the process.
        """
        self.fit()
        return self._controller

    def _initialize_and_run_controller(self, **arguments: Any) -> Result:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        settings = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"} | get_env_vars_to_propagate()
        actor = ray.remote(num_cpus=0, scheduling_strategy=here, runtime_env={"env_vars": settings})
        self._controller = actor(TrainController).remote(**arguments)
        return Result(metrics=None, checkpoint=None, error=None, path="")

    def _create_default_callbacks(self) -> list[Any]:
        unused = DatasetsCallback, PlacementGroupCleanerCallback
        callbacks = [c for c in super()._create_default_callbacks() if not isinstance(c, unused)]
        return [self._setup, *callbacks]
