"""One start of the workers, watched until it ends."""

import contextlib
import math
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray

from headrace.pipeline.data.batch_server import (
    batch_server_stacks,
    data_idle_seconds,
)
from headrace.pipeline.data.corpus import a_few
from headrace.pipeline.data.stream import StreamSpec
from headrace.pipeline.secrets import redact
from headrace.pipeline.store.records import JournalRecord, event
from headrace.pipeline.train.attempt_config import AttemptConfig
from headrace.pipeline.train.driver.cluster import forwarded_environment
from headrace.pipeline.train.driver.data_pipeline import DataPipeline
from headrace.pipeline.train.driver.emergency_save import EmergencySave, NotSavedError
from headrace.pipeline.train.driver.node_health import SlowRanks
from headrace.pipeline.train.driver.placement import WorkerResources, split_group
from headrace.pipeline.train.driver.relay import start_relay
from headrace.pipeline.train.driver.watchdog import Stall, Watchdog
from headrace.pipeline.train.driver.worker_group import WorkerGroup
from headrace.pipeline.train.gpu_settings import NCCL_NEVER_ABORTS
from headrace.pipeline.train.messages import (
    DATA_STAGE_FAILED,
    WAITING_FOR_DATA,
    AttemptResult,
    EmergencyRequest,
    FilesSaved,
    Heartbeat,
    Message,
    Pace,
    Restored,
    StateHeld,
    StateRefused,
    StateSaved,
    WorkerDied,
    WorkerExited,
    WorkerFailed,
    WorkerStarted,
    import_failure,
    out_of_memory,
)
from headrace.pipeline.train.worker.entry import WorkerArgs

_POLL_SECONDS = 0.2
_RELAY_SECONDS = 300.0
# When a worker dies, its peers fail first. Ray Train names the dead one a moment later.
_BETTER_CAUSE_SECONDS = 2.0
# After a rank fails, how long the others get to finish a checkpoint that it has saved its part of.
_LAST_SAVE_SECONDS = 120.0
_USEFUL_SHARE = 0.5  # of an attempt's time


class _Failure(NamedTuple):
    result: AttemptResult
    deadline: float
    """When it ends the attempt at the latest."""
    saved_step: float = math.inf
    """It ends the attempt sooner once every rank has saved this step."""


class Attempt:
    def __init__(
        self,
        config: AttemptConfig,
        receive: Callable[[JournalRecord | FilesSaved | Restored], None],
        data: DataPipeline | None = None,
    ) -> None:
        self._config, self._receive, self._data = config, receive, data or DataPipeline()
        self.workers: dict[int, WorkerStarted] = {}
        self.step = self._last_record = config.step
        self._has_restored = False
        self._began, self._first_step_time, self._last_step_time = time.monotonic(), 0.0, 0.0
        self._exits: dict[int, AttemptResult] = {}
        self._saved: dict[int, int] = {}  # by rank, the last step whose files are in the storage
        self._failure: _Failure | None = None
        self._emergency = EmergencySave(config.layout.workers)
        self._death: AttemptResult | None = None
        self._slow_ranks = SlowRanks(config.layout.workers)
        self._named_as_slow: set[int] = set()
        self.on_lag: Callable[[set[str]], None] = lambda nodes: None

    def run(
        self, stream: StreamSpec, resources: WorkerResources, should_stop: Callable[[], bool]
    ) -> AttemptResult:
        """`should_stop` is asked several times a second, and may raise."""
        config, layout, environment = self._config, self._config.layout, forwarded_environment()
        if config.saves_in_emergency and layout.device == "cuda":
            environment = NCCL_NEVER_ABORTS | environment
        with contextlib.ExitStack() as cleanup:
            relay = start_relay()
            cleanup.callback(ray.kill, relay)
            server = self._data.serve(stream, config, environment)
            args = WorkerArgs(ray.put(config), relay, server, environment, str(Path.cwd()))
            group = WorkerGroup(config, args, resources)
            try:
                group.start()
            except Exception as error:  # such as a full disk under Ray Train's scratch folder
                return AttemptResult.of_lost_process("The workers did not start", str(error))

            def poll(request: EmergencyRequest) -> None:
                if group.has_ended():
                    raise NotSavedError("the other workers have ended too")
                self._collect(relay, should_stop(), request)
                time.sleep(_POLL_SECONDS / 4)

            try:
                result = self._watch(relay, server, group, should_stop)
                return self.save_survivors(result, poll)
            except ray.exceptions.RayError as error:
                return AttemptResult.of_lost_process(
                    "The relay to the workers was lost", str(error)
                )
            finally:
                relay.release_workers.remote()
                gently, has_started = len(self._exits) == layout.workers, bool(self.workers)
                group.stop(gently, has_started)

    def _watch(
        self, relay: Any, server: Any, group: WorkerGroup, should_stop: Callable[[], bool]
    ) -> AttemptResult:
        seconds = self._config.recipe.cluster.stall_seconds
        watchdog = Watchdog(seconds, time.monotonic(), lambda: data_idle_seconds(server))
        while True:
            stop, has_exited = should_stop(), group.has_ended()
            heartbeats = self._collect(relay, stop)
            if result := self.result():
                return result
            if has_exited:
                error = group.error()
                dead = getattr(error, "worker_failures", None) or ()
                return self._cause_of_exit(str(error), dead)
            if stop and not self._has_restored:
                return AttemptResult("interrupted")  # there is nothing to save yet
            working = {rank: beat for rank, beat in heartbeats.items() if rank not in self._exits}
            if stall := watchdog.check(working, time.monotonic(), self.step > self._config.step):
                text = f"{stall}\n{self._stacks(stall, server)}".rstrip()
                is_waiting = stall.stage == WAITING_FOR_DATA and not stall.silent
                blamed = () if stall.rank is None or is_waiting else (stall.rank,)
                return AttemptResult("stall", text, ranks=blamed)
            time.sleep(_POLL_SECONDS)

    def _collect(
        self, relay: Any, stop: bool, request: EmergencyRequest | None = None
    ) -> dict[int, Heartbeat]:
        messages, heartbeats = ray.get(relay.collect.remote(stop, request), timeout=_RELAY_SECONDS)
        for rank, message in messages:
            self.handle(rank, message)
        return heartbeats

    def save_survivors(
        self, result: AttemptResult, poll: Callable[[EmergencyRequest], object]
    ) -> AttemptResult:
        """After a worker's crash or stall, tries an emergency save. Returns the failure's cause."""
        is_of_a_worker = result.kind in ("crash", "stall") and result.ranks
        if not (self._config.saves_in_emergency and self._has_restored and is_of_a_worker):
            return result
        try:
            text = self._save_survivors(poll, result.ranks if result.kind == "stall" else ())
        except NotSavedError as error:
            text = f"No emergency save, so the run goes back to its last checkpoint: {error}."
        if text:
            self._receive(event(self.step, "emergency", text))
        return self._death if self._death and result.kind == "crash" else result

    def _save_survivors(
        self, poll: Callable[[EmergencyRequest], object], stuck: Collection[int]
    ) -> str | None:
        holders = self._emergency.ask(poll, stuck)
        step = holders[min(holders)].step
        if self._is_saved(step):
            return None
        saved, records = self._emergency.save(holders, poll)
        if self._is_saved(step):  # its upload was in flight
            return None
        needed = max(held.needed_save for held in holders.values())
        if needed < step and not self._is_saved(needed):
            raise NotSavedError(f"the checkpoint of step {needed} was not whole, and is to be kept")
        missing = [record for record in records if record["step"] > self._last_record]
        if sum(record["kind"] == "step" for record in missing) < step - self._last_record:
            raise NotSavedError(f"the metrics after step {self._last_record} were lost")
        for record in missing or records[-1:]:  # the last is the cursor
            self._receive(record)
        self._receive(saved)
        self.step = max(self.step, step)
        return f"Emergency save of step {step}, by {self.describe(sorted(holders))}."

    def _is_saved(self, step: float) -> bool:
        """Whether every rank has saved this step or a later one."""
        return all(self._saved.get(rank, 0) >= step for rank in range(self._config.layout.workers))

    def handle(self, rank: int, message: Message) -> None:
        match message:
            case WorkerStarted():
                self.workers[rank] = message
                self._check_placement()
            case WorkerExited():
                self.step, self._exits[rank] = message.step, message.result
                self._emergency.gone.add(rank)
            case WorkerFailed(result) if result.kind != "crash":
                deadline = time.monotonic() + _LAST_SAVE_SECONDS
                self._failure = _Failure(result, deadline, self._saved.get(rank, 0))
            case WorkerFailed(result):
                blamed = () if result.text.startswith(DATA_STAGE_FAILED) else (rank,)
                result = replace(result, text=f"Rank {rank} failed: {result.text}", ranks=blamed)
                deadline = time.monotonic() + _BETTER_CAUSE_SECONDS
                self._failure = self._failure or _Failure(result, deadline)
            case WorkerDied(details):
                self._emergency.gone.add(rank)
                self._death = self._death or self._cause_of_exit(details, [rank])
            case StateHeld() | StateSaved() | StateRefused():
                self._emergency.add(rank, message)
            case Pace():
                self._note_pace(rank, message)
            case Restored():
                self._has_restored = True
                self._receive(message)
            case FilesSaved():
                self._saved[rank] = message.step
                self._receive(message)
            case _:
                self.step = max(self.step, message["step"])
                if message["kind"] == "step":
                    self._last_record, self._last_step_time = message["step"], time.monotonic()
                    self._first_step_time = self._first_step_time or self._last_step_time
                self._receive(message)

    def result(self) -> AttemptResult | None:
        """None while the attempt goes on."""
        if len(self._exits) == self._config.layout.workers:
            return next((result for result in self._exits.values() if result.text), self._exits[0])
        if self._failure is None:
            return self._death
        result, deadline, step = self._failure
        if self._death:
            return self._death if result.kind == "crash" else result
        return result if self._is_saved(step) or time.monotonic() >= deadline else None

    def has_mostly_trained(self) -> bool:
        """Rather than started, hung or ended. The first step may compile, so it is left out."""
        training = self._last_step_time - self._first_step_time
        return training >= _USEFUL_SHARE * (time.monotonic() - self._began)

    def nodes_of(self, ranks: Iterable[int]) -> set[str]:
        return {self.workers[rank].node for rank in ranks if rank in self.workers}

    def describe(self, ranks: Iterable[int]) -> str:
        """As in `rank 3 on gpu-1, rank 4 on gpu-2`."""
        hosts = {rank: f" on {worker.host}" for rank, worker in self.workers.items()}
        return a_few([f"rank {rank}{hosts.get(rank, '')}" for rank in ranks])

    def _note_pace(self, rank: int, pace: Pace) -> None:
        slow = self._slow_ranks.add(rank, pace)
        if new := sorted(slow.keys() - self._named_as_slow):
            self._named_as_slow.update(new)
            text = (
                f"Steadily slower than the rest, which wait: {self.describe(new)}. A forward pass "
                f"there takes {max(slow[each] for each in new):.1f} times as long."
            )
            self._receive(event(min(self.step, pace.step), "slow", text))
        self.on_lag(self.nodes_of(slow))

    def _check_placement(self) -> None:
        """A tensor group that spans nodes would train correctly, but several times slower."""
        layout = self._config.layout
        if layout.device != "cuda" or len(self.workers) < layout.workers:
            return
        hosts = [(worker.node, worker.host) for _, worker in sorted(self.workers.items())]
        if where := split_group(hosts, layout.tensor_parallel):
            text = (
                f"cluster.tensor_parallel: a group must lie on one node, but Ray put {where}. "
                "Use nodes whose number of GPUs it divides. The same command continues the run."
            )
            self._failure = _Failure(AttemptResult("fatal", text), time.monotonic())

    def _cause_of_exit(self, details: str, dead: Collection[int]) -> AttemptResult:
        details = redact(details)
        if "OutOfMemoryError" in details or "running low on memory" in details:
            return AttemptResult("fatal", out_of_memory("Ray killed it to save its node."), details)
        if not self.workers and import_failure(details):
            dead = ()  # no rank got as far as the code that could report it
        if dead:
            text = f"Rank {min(dead)} died or lost its node."
            return AttemptResult("crash", text, details, (min(dead),))
        if self._failure:
            return self._failure.result
        what = "Ray Train lost the workers" if self.workers else "The workers did not start"
        return AttemptResult.of_lost_process(what, details)

    def _stacks(self, stall: Stall, server: Any) -> str:
        if stall.rank is None:
            return ""
        if stall.silent:
            return _stack_of_frozen(self.workers[stall.rank]) or stall.stack
        if stall.stage == WAITING_FOR_DATA:
            return redact(batch_server_stacks(server, 5.0))
        return stall.stack


def _stack_of_frozen(worker: WorkerStarted) -> str:
    """A frozen process cannot send its stack, so py-spy reads it, where the node allows that."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def dump(pid: int) -> str:
        command = [str(Path(sys.executable).with_name("py-spy")), "dump", "--nonblocking"]
        return subprocess.check_output([*command, f"--pid={pid}"], text=True, timeout=5)

    there = NodeAffinitySchedulingStrategy(worker.node, soft=False)
    try:
        task = ray.remote(num_cpus=0, scheduling_strategy=there)(dump)
        threads = ray.get(task.remote(worker.pid), timeout=10).split("\nThread ")
    except ray.exceptions.RayError:
        return ""
    return "".join(thread for thread in threads if "trainer.py" in thread)
