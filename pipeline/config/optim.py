"""The recipe's `optim` section."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from headrace.common.plugins import is_reference
from headrace.pipeline.config.fields import Section, Whole

Beta = Annotated[float, Field(ge=0, lt=1)]
BUILTIN_OPTIMIZERS = ("adamw", "muon")


class ParameterGroup(Section):
    """Settings for some of the parameters."""

    match: str = Field(default="*", min_length=1)
    """A glob on parameter names, such as `embedding.*` or `blocks.[0-3].*`."""
    optimizer: Literal["adamw", "muon"] | None = None
    """Matches only the parameters that this optimizer updates. Null matches those of both."""
    lr_scale: float | None = Field(default=None, ge=0)
    """Multiplies the learning rate. 0 freezes the parameters, which then need no optimizer
    state."""
    weight_decay: float | None = Field(default=None, ge=0)
    """Replaces `optim.weight_decay`. Unlike that, it also applies to norms and biases."""

    @model_validator(mode="after")
    def _sets_something(self) -> Self:
        if self.lr_scale is None and self.weight_decay is None:
            raise ValueError("give lr_scale, weight_decay or both")
        return self


class OptimConfig(Section):
    """The optimizer and its learning rate."""

    name: str = "adamw"
    """`adamw`, `muon`, or `module:Class` for a `torch.optim.Optimizer` of your own. `muon`
    orthogonalizes the updates of the blocks' matrices, scaled to the size of AdamW's, and leaves
    the embeddings, the head and vectors to AdamW."""
    options: dict[str, JsonValue] = {}
    """More arguments for a class of your own. It also gets this section's `betas`, `eps` and
    `momentum` if its constructor has them, unless one is set to null here."""
    lr: float = Field(default=6e-4, gt=0)
    """The peak learning rate."""
    lr_factor: float = Field(default=1.0, gt=0, le=1e6, exclude=True)
    """Multiplies the `lr` that `size` derives. Tune it on a small size, and keep it for a large."""
    min_lr: float | None = Field(default=None, ge=0)
    """The learning rate of the last step. Null is a tenth of `lr`."""
    warmup: Whole | Annotated[float, Field(gt=0, lt=1)] = 100
    """The number of warm-up steps. A number under 1 is a share of all the steps."""
    rewarmup: Whole = 0
    """For a branch: the number of steps over which the learning rate moves from its parent's
    last rate to that of its own schedule."""
    schedule: Literal["cosine", "wsd", "linear", "constant"] = "cosine"
    """After the warm-up: `cosine`, `linear`, `constant`, or `wsd`, which holds `lr` and then
    falls in a straight line."""
    decay_share: float = Field(default=0.2, gt=0, le=1)
    """The share of the steps, at the end, over which `wsd` falls."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's decay rates."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""
    momentum: Beta = 0.95
    """Muon's momentum."""
    weight_decay: float = Field(default=0.1, ge=0)
    """The weight decay of matrices and embeddings. Norms and biases get none."""
    clip: float = Field(default=1.0, ge=0)
    """Clips the gradient to this norm. 0 turns clipping off."""
    groups: list[ParameterGroup] = []
    """Sets the learning rate and weight decay by parameter name. If two entries set the same
    option for a parameter, the later one wins."""

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: Any) -> Any:
        if name not in BUILTIN_OPTIMIZERS and not is_reference(name):
            raise ValueError("should be 'adamw', 'muon' or module:Class")
        return name

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.schedule != "constant" and self.final_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr:g}) is above lr ({self.lr:g})")
        if self.options and self.name in BUILTIN_OPTIMIZERS:
            raise ValueError(f"options are for a class of your own, not for {self.name}")
        for key in sorted(self.options.keys() & {"params", "lr", "weight_decay"}):
            raise ValueError(f"options cannot set {key}, which Headrace passes itself")
        return self

    @property
    def final_lr(self) -> float:
        return self.lr / 10 if self.min_lr is None else self.min_lr

    def warmup_steps(self, total_steps: int) -> int:
        if isinstance(self.warmup, int):
            return self.warmup
        return max(1, math.ceil(round(self.warmup * total_steps, 6)))  # 0.07 * 100 is just over 7

    def lr_at(self, step: int, total_steps: int) -> float:
        """Rises to `lr` at the end of the warm-up, and falls to `min_lr` at the last step."""
        decay_start = warmup = self.warmup_steps(total_steps)
        if step <= warmup:
            return self.lr * step / warmup
        if self.schedule == "constant":
            return self.lr
        if self.schedule == "wsd":
            decay_start = max(warmup, total_steps - max(1, round(total_steps * self.decay_share)))
        done = min(1.0, max(0, step - decay_start) / max(1, total_steps - decay_start))
        left = (1 + math.cos(math.pi * done)) / 2 if self.schedule == "cosine" else 1 - done
        return self.final_lr + (self.lr - self.final_lr) * left
