"""When a checkpoint is due."""

import math
import time

from headrace.pipeline.config.recipe import CheckpointConfig
from headrace.pipeline.train.attempt_config import FailureHistory

# A young run counts as having failed once in an hour, so it errs on the side of saving.
_PRIOR_SECONDS = 3600.0
_SHORTEST_SECONDS = 60.0


def best_interval(save_seconds: float, failures: int, running_seconds: float) -> float:
    """The seconds between saves that lose the least to saving and to failures (Young 1974)."""
    between_failures = (running_seconds + _PRIOR_SECONDS) / (failures + 1)
    return max(_SHORTEST_SECONDS, math.sqrt(2 * save_seconds * between_failures))


class SaveSchedule:
    """A save that falls due during an upload is made later, unless it was only for `keep_best`."""

    def __init__(self, config: CheckpointConfig, history: FailureHistory) -> None:
        self._config, self._history = config, history
        self._began = self._last_save = time.monotonic()
        self.save_seconds = 0.0
        """How long the last save held training up."""
        self._is_due = False
        self.is_milestone_due = False
        self.best_eval_loss: float | None = None
        """The lowest held-out loss of a checkpoint so far."""

    def is_due(self, step: int, eval_loss: float | None, requested: bool) -> bool:
        """Call it after each step. The ranks may disagree, since each has its own clock."""
        config = self._config
        self.is_milestone_due |= bool(config.keep_every and step % config.keep_every == 0)
        self.is_milestone_due |= step in config.keep_at
        self._is_due |= requested or bool(config.every and step % config.every == 0)
        is_overdue = time.monotonic() - self._last_save >= self._interval()
        is_best = config.keep_best and self._improves(eval_loss)
        return self._is_due or self.is_milestone_due or is_overdue or is_best

    def is_needed(self, eval_loss: float | None) -> bool:
        """Whether a save now would be one that is kept for its own sake."""
        return self.is_milestone_due or (self._config.keep_best and self._improves(eval_loss))

    def best_with(self, eval_loss: float | None) -> float | None:
        return eval_loss if self._improves(eval_loss) else self.best_eval_loss

    def mark_saved(self, eval_loss: float | None) -> None:
        self.best_eval_loss = self.best_with(eval_loss)
        self._is_due, self.is_milestone_due, self._last_save = False, False, time.monotonic()

    def _interval(self) -> float:
        if (minutes := self._config.minutes) != "auto":
            return 60 * (minutes or math.inf)
        running = self._history.seconds + time.monotonic() - self._began
        return best_interval(self.save_seconds, self._history.count, running)

    def _improves(self, eval_loss: float | None) -> bool:
        best = self.best_eval_loss
        return eval_loss is not None and (best is None or eval_loss < best)
