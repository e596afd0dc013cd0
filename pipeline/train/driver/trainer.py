"""Ray Train's `TorchTrainer`, without two helper processes that each add seconds to a restart."""

from typing import Any

from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[None]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class LeanTrainer(TorchTrainer):
    """The dealer brings the data, and the driver removes the placement group."""

    def _create_default_callbacks(self) -> list[Any]:
        unused = DatasetsCallback, PlacementGroupCleanerCallback
        callbacks = super()._create_default_callbacks()
        return [_NoDatasets(), *(each for each in callbacks if not isinstance(each, unused))]
