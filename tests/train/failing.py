"""Runs an attempt in gloo processes of its own, of which some fail at a chosen point of a step."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

from headrace.pipeline.train.messages import AttemptResult, WorkerDied
from tests.services import free_port
from tests.train import gloo


@dataclass(frozen=True)
class Fault:
    """From `step` on, `rank` does `action` in place of a method in `pipeline/train`."""

    rank: int
    step: int
    where: str = "engines.base:Engine.loss"
    action: str = "die"

    def act(self, original, *arguments):
        if self.action in ("die", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if self.action == "die" else signal.SIGSTOP)
        elif self.action == "hang":
            time.sleep(10**6)
        elif self.action == "raise":
            raise OSError("the device fell over")
        elif self.action == "drift":
            arguments[0].model.norm.weight.data[0] += 1e-3
            return original(*arguments)
        return []  # "mute"


def _install(faults):
    from headrace.pipeline.train.worker.trainer import Trainer

    now, train_step = [0], Trainer.train_step

    def note_step(self, prepared):
        now[0] = prepared.batch.step
        return train_step(self, prepared)

    def patch(fault):
        path, _, name = fault.where.rpartition(".")
        owner = pkgutil.resolve_name(f"headrace.pipeline.train.{path}")
        original = getattr(owner, name)

        def patched(*arguments, **options):
            if now[0] >= fault.step:
                return fault.act(original, *arguments)
            return original(*arguments, **options)

        setattr(owner, name, patched)

    Trainer.train_step = note_step
    for fault in faults:
        patch(fault)


def _work(rank, port, pipe, config, stream, faults):
    from headrace.pipeline.train.worker.channel import DriverChannel

    channel = DriverChannel()

    def exchange():
        while True:
            if messages := channel.drain():
                pipe.send(messages)
            if pipe.poll(0.01):
                channel.receive(pipe.recv())

    gloo.join_group(rank, config.layout.workers, port)
    _install(fault for fault in faults if fault.rank == rank)
    threading.Thread(target=exchange, daemon=True).start()
    try:
        gloo.train_on_rank(rank, config, stream, channel)
    except Exception as error:
        channel.fail(error)
    time.sleep(10**6)


def run_with(faults, attempt, stream):
    """In place of `Attempt.run`. Pipes stand for the relay, and a short quiet for the watchdog."""
    context, config, port = multiprocessing.get_context("forkserver"), attempt._config, free_port()
    stuck = [fault for fault in faults[-1:] if fault.action in ("hang", "freeze")]
    ranks, processes, sent = {}, [], []
    for rank in range(config.layout.workers):
        ours, theirs = context.Pipe()
        arguments = rank, port, theirs, config, stream, faults
        processes.append(context.Process(target=_work, args=arguments))
        processes[-1].start()
        theirs.close()
        ranks[ours] = rank

    def poll(request=None):
        if request and request not in sent:
            sent.append(request)
            for pipe in ranks:
                with contextlib.suppress(OSError):
                    pipe.send(request)
        for pipe in wait(list(ranks), 0.05):
            try:
                messages = pipe.recv()
            except (EOFError, OSError):
                attempt.handle(ranks.pop(pipe), WorkerDied("killed"))
                continue
            for message in messages:
                attempt.handle(ranks[pipe], message)

    try:
        deadline = time.monotonic() + 300
        while not (result := attempt.result()):
            assert time.monotonic() < deadline, "the ranks hang"
            poll()
            if stuck and attempt.step == stuck[0].step - 1:
                time.sleep(1)
                result = AttemptResult("stall", "No progress.", ranks=(stuck[0].rank,))
                break
        return attempt.save_survivors(result, poll)
    finally:
        for process in processes:
            process.kill()
