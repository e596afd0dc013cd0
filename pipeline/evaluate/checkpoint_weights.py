"""A checkpoint's parameters and buffers, each read and verified when it is asked for."""

import torch
from torch import Tensor

from models.foreign import misfit
from models.weights import stored_tensors
from models.zoo import ModelSpec, build_skeleton
from pipeline.errors import RunError
from pipeline.store.checkpoints import Checkpoint
from pipeline.store.fragments import DamagedCheckpointError


class CheckpointWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        manifest = checkpoint.manifest
        self._wanted = stored_tensors(build_skeleton(ModelSpec.model_validate(manifest.model)))
        # They differ if a user's own class has been edited since.
        problems = [f"{name} is left over" for name in manifest.shapes if name not in self._wanted]
        for name, tensor in self._wanted.items():
            if name not in manifest.shapes:
                problems.append(f"{name} is missing")
            elif list(manifest.shapes[name]) != list(tensor.shape):
                problems.append(f"{name} is {manifest.shapes[name]}, not {list(tensor.shape)}")
        if problems:
            raise misfit(checkpoint.url, problems)

    def tensor(self, name: str) -> Tensor:
        try:
            value = torch.from_numpy(self._checkpoint.tensor(name))
        except DamagedCheckpointError as error:
            raise RunError(f"{self._checkpoint.url} is damaged: {error}.") from None
        wanted = self._wanted[name]
        return value if wanted.is_floating_point() else value.to(wanted.dtype)
