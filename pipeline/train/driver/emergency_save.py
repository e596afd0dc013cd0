"""After a failure, has the surviving workers save the last completed step, if they can."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from headrace.pipeline.store.records import JournalRecord
from headrace.pipeline.train.messages import (
    EmergencyReply,
    EmergencyRequest,
    FilesSaved,
    StateHeld,
    StateRefused,
    StateSaved,
)

SAVE_SECONDS = 120.0
# A rank that is frozen, or whose node has no power, is not known to be dead for much longer.
_ANSWER_SECONDS = 5.0


class NotSavedError(Exception):
    """Says why the run must go back to its last checkpoint."""


class EmergencySave:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._replies: dict[int, EmergencyReply] = {}
        self.gone: set[int] = set()
        """The ranks that have died or exited."""

    def add(self, rank: int, reply: EmergencyReply) -> None:
        self._replies[rank] = reply

    def ask(
        self, poll: Callable[[EmergencyRequest], object], stuck: Collection[int]
    ) -> dict[int, StateHeld]:
        """The ranks that together hold the newest whole step, if possible without the `stuck` ones.

        `poll` passes a request on, waits a moment, and calls `add` with any replies.
        """
        self._wait(poll, EmergencyRequest(), range(self._workers), _ANSWER_SECONDS)
        alive = {rank: reply for rank, reply in self._replies.items() if rank not in self.gone}
        held = {rank: reply for rank, reply in alive.items() if isinstance(reply, StateHeld)}
        if holders := choose_holders(held):
            return choose_holders({r: holders[r] for r in holders.keys() - set(stuck)}) or holders
        raise NotSavedError(self._refusal() or "the surviving workers lack a part of the state")

    def save(
        self, holders: Mapping[int, StateHeld], poll: Callable[[EmergencyRequest], object]
    ) -> tuple[FilesSaved, list[JournalRecord]]:
        """The whole checkpoint, ready to commit, and the latest records up to its step."""
        began, step = time.monotonic(), holders[min(holders)].step
        self._replies = {}
        self._wait(poll, EmergencyRequest(step, shares_of(holders)), holders, SAVE_SECONDS)
        replies = [self._replies.get(rank) for rank in sorted(holders)]
        saved = [reply for reply in replies if isinstance(reply, StateSaved)]
        if len(saved) < len(holders):
            late = f"it took more than {SAVE_SECONDS:.0f} s"
            cause = "another worker died" if self.gone & holders.keys() else late
            raise NotSavedError(self._refusal() or cause)
        first, files = saved[0], [file for reply in saved for file in reply.files]
        assert first.manifest
        manifest = replace(first.manifest, files=files, rank_states=first.rank_states)
        seconds = time.monotonic() - began
        return FilesSaved(step, [], [], seconds, manifest, is_whole=True), first.records

    def _wait(
        self,
        poll: Callable[[EmergencyRequest], object],
        request: EmergencyRequest,
        ranks: Collection[int],
        seconds: float,
    ) -> None:
        deadline = time.monotonic() + seconds
        while set(ranks) - self.gone - self._replies.keys() and time.monotonic() < deadline:
            poll(request)
            if request.step is not None:  # a late answer to the first request is none to this
                self._replies = {
                    rank: reply
                    for rank, reply in self._replies.items()
                    if rank in ranks and not isinstance(reply, StateHeld)
                }

    def _refusal(self) -> str | None:
        replies = (reply for _, reply in sorted(self._replies.items()))
        return next((reply.reason for reply in replies if isinstance(reply, StateRefused)), None)


def choose_holders(held: Mapping[int, StateHeld]) -> dict[int, StateHeld]:
    """Those at the newest step of which every part is held. Empty if there is no such step."""
    for step in sorted({each.step for each in held.values()}, reverse=True):
        holders = {rank: each for rank, each in held.items() if each.step == step}
        parts = {each.part for each in holders.values()}
        if len({(each.part, each.checksums) for each in holders.values()}) > len(parts):
            raise NotSavedError("surviving workers that should hold the same weights do not")
        if len(parts) == holders[min(holders)].parts:
            return holders
    return {}


def shares_of(holders: Mapping[int, StateHeld]) -> dict[int, tuple[int, int]]:
    """Ranks with the same part divide it among them."""
    by_part = defaultdict(list)
    for rank in sorted(holders):
        by_part[holders[rank].part].append(rank)
    return {rank: (n, len(ranks)) for ranks in by_part.values() for n, rank in enumerate(ranks)}
