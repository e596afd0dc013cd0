"""Calls the callbacks' hooks, and collects what they log and ask for."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, SupportsFloat

from torch import Tensor

from headrace.pipeline.loading.rank_state import RankState
from headrace.pipeline.store.records import STEP_FIELDS, event
from headrace.pipeline.train.attempt_config import AttemptConfig
from headrace.pipeline.train.callback import Callback, CallbackContext
from headrace.pipeline.train.engines.base import Engine
from headrace.pipeline.train.optim.optimizer import GradientObserver
from headrace.pipeline.train.worker.callbacks.evaluation import Evaluator, SaveForTasks
from headrace.pipeline.train.worker.callbacks.layer_norms import LayerNorms
from headrace.pipeline.train.worker.callbacks.loading import callback_classes
from headrace.pipeline.train.worker.callbacks.profiling import Profiler
from headrace.pipeline.train.worker.callbacks.sampling import Sampler
from headrace.pipeline.train.worker.channel import DriverChannel
from headrace.pipeline.train.worker.metrics import MetricsRecorder

Hook = Literal["on_start", "before_step", "after_step", "between_steps", "on_end"]
_BEFORE_THE_SAVE = ("on_start", "before_step", "after_step")


class CallbackRunner(CallbackContext):
    def __init__(
        self,
        engine: Engine,
        config: AttemptConfig,
        recorder: MetricsRecorder,
        channel: DriverChannel,
        micro_batch: int,
    ) -> None:
        recipe = config.recipe
        self.step, self.total_steps, self.is_last_step = config.step, recipe.total_steps, False
        self.rank, self.world_size = engine.mesh.rank, engine.mesh.world_size
        self.run, self.tokenizer = config.run_url, config.tokenizer
        self.model, self.device = engine.model, engine.device
        self._engine, self._recorder, self._channel = engine, recorder, channel
        self.evaluator = Evaluator(engine, config, recorder, channel, micro_batch)
        # Built-in ones first, so that a user's can read the held-out loss and the norms.
        self._builtin: list[Callback] = []
        if recipe.profile.step:
            self._builtin.append(Profiler(recipe.profile.step, recipe.profile.steps, recorder))
        if recipe.profile.norms_every:
            self._builtin.append(LayerNorms(recipe.profile.norms_every, engine.table, recorder))
        if config.heldout:
            self._builtin.append(self.evaluator)
        if recipe.eval.tasks and recipe.eval.tasks_every:
            self._builtin.append(SaveForTasks(recipe.eval.tasks_every))
        if recipe.sample.every:
            self._builtin.append(Sampler(engine, recipe, recorder, channel))
        classes = callback_classes(recipe)
        self._own = {key: cls(**options) for key, (cls, options) in classes.items()}
        self._hook: Hook = "on_start"
        self._running = ""
        self.logged: dict[str, float] = {}
        self.observers: list[GradientObserver] = []
        self.save_requested = False
        self.stop_reason: str | None = None

    def call(self, hook: Hook) -> None:
        self._hook = hook
        for callback in self._builtin:
            getattr(callback, hook)(self)
        for key, callback in self._own.items():
            self._running = key
            self._channel.enter_stage(f"{key}.{hook}")
            try:
                getattr(callback, hook)(self)
            except Exception as error:
                error.add_note(f"It was raised by {key}.{hook}, at step {self.step}.")
                raise

    def finish_step(self) -> None:
        """Forgets what applied to one step only."""
        self.logged, self.observers, self.save_requested = {}, [], False

    def stateful(self) -> list[str]:
        """Those that may have state to save, now or later."""
        own = self._own.items()
        return [key for key, each in own if type(each).state_dict is not Callback.state_dict]

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {key: state for key, each in self._own.items() if (state := each.state_dict())}

    def load_state_dict(self, states: Mapping[str, dict[str, Any]]) -> None:
        for key in self._own.keys() & states.keys():
            self._own[key].load_state_dict(states[key])

    def check_state(self) -> None:
        """Raises now, and not at the first checkpoint, if a state cannot be saved."""
        RankState(callbacks=self.state_dict()).snapshot()

    @property
    def metrics(self) -> Mapping[str, Any]:
        self._require("metrics", "after_step")
        record = {key: value for key, value in self._recorder.latest().items() if key != "kind"}
        return record | self.logged

    def log(self, name: str, value: SupportsFloat) -> None:
        self._require("log", *_BEFORE_THE_SAVE)
        if not isinstance(name, str) or not name or name in STEP_FIELDS:
            raise ValueError(f"A metric cannot be named {name!r}. Use another name.")
        self.logged[name] = float(value.detach() if isinstance(value, Tensor) else value)

    def note(self, text: str) -> None:
        self._recorder.report(event(self.step, "note", str(text)))

    def request_save(self) -> None:
        self._require("request_save", *_BEFORE_THE_SAVE)
        self.save_requested = True

    def request_stop(self, reason: str = "") -> None:
        self._require("request_stop", *_BEFORE_THE_SAVE)
        self.stop_reason = f"{self._running} stopped the run{f': {reason}' if reason else '.'}"

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        tensors = self._engine.own_tensors()
        return ((span.name, values) for span, values in tensors if span.slot == "weight")

    def watch_gradients(self, observe: GradientObserver) -> None:
        self._require("watch_gradients", "before_step")
        self.observers.append(observe)

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        on_device = values.detach().to(self.device, copy=True)
        return self._engine.mesh.world.all_reduce_sum(on_device).to(values.device)

    def _require(self, member: str, *hooks: str) -> None:
        if self._hook not in hooks:
            raise ValueError(f"context.{member} works in {', '.join(hooks)}, not in {self._hook}.")
