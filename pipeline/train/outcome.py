"""What training gives back to its caller."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """How a call to `train` ended."""

    run: str
    """The run's folder or URL."""
    state: str
    """`finished` or `stopped`."""
    step: int
    """The step of the newest checkpoint."""
    loss: float | None
    eval_loss: float | None
    """Of that step, if it was evaluated."""
    trained: bool = True
    """False if the run was already there."""
    signal: str | None = None
    """The signal that stopped it."""
