"""The functions that Ray Train runs on each worker."""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from headrace.pipeline.allocator import keep_freed_memory
from headrace.pipeline.store.records import event
from headrace.pipeline.train.messages import Heartbeat, WorkerStarted
from headrace.pipeline.train.patches.tcp_store import keep_store_on_loopback
from headrace.pipeline.train.worker.channel import DriverChannel
from headrace.pipeline.train.worker.cpu_threads import stop_spinning_when_crowded, thread_count

_HEARTBEAT_SECONDS = 0.2
_STACK_AFTER_SECONDS = 1.0
_LINGER_SECONDS = 600.0


@dataclass(frozen=True)
class WorkerArgs:
    config: Any
    """A reference to the `AttemptConfig`, which holds the tokenizer and the held-out rows."""
    relay: Any
    batch_server: Any
    environment: dict[str, str]
    """Holds credentials, so it travels as an argument: a runtime environment is logged."""
    working_directory: str


def set_up_process(environment: dict[str, str]) -> None:
    """Runs before the process groups are made, which read these variables."""
    os.environ.update(environment)
    # gloo would listen at the address of the host's name, which on many machines is 127.0.1.1.
    if interface := interface_with(ray.util.get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    keep_store_on_loopback()


def interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), None)


def run_worker(args: WorkerArgs) -> None:
    with contextlib.suppress(OSError):  # a user's own classes are looked for there
        os.chdir(args.working_directory)
    channel = DriverChannel()
    sender = _MessageSender(channel, args.relay, int(os.environ["RANK"]))
    sender.start()
    try:
        _train(args, channel)
    except Exception as error:
        channel.fail(error)
        if channel.on_request:  # the driver may ask for an emergency save, and then ends the worker
            sender.is_urgent = True
            time.sleep(_LINGER_SECONDS)
    sender.finish()


def _train(args: WorkerArgs, channel: DriverChannel) -> None:
    gc.disable()  # a third of the time that the imports take would go to collecting
    import torch
    from ray.train.torch import get_device

    from headrace.pipeline.data.batch_server import iter_batches
    from headrace.pipeline.train.engines.build import build_engine
    from headrace.pipeline.train.mesh import ParallelMesh
    from headrace.pipeline.train.worker.trainer import Trainer

    config = ray.get(args.config)
    threads = thread_count(config.recipe.cluster.threads, int(os.environ["LOCAL_WORLD_SIZE"]))
    torch.set_num_threads(threads)
    stop_spinning_when_crowded(threads)
    device = get_device() if config.layout.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # DeepSpeed takes its device from this, and past ten GPUs Ray numbers the two differently.
        os.environ["LOCAL_RANK"] = str(device.index)
    mesh = ParallelMesh(config.layout, config.collective_timeout)
    if mesh.rank == 0:
        _report_own_warnings(channel, config.step)
    batches = iter_batches(args.batch_server, mesh.dp_rank, mesh.peer_rank)
    engine = build_engine(config.spec, config.recipe, config.layout, mesh, device)
    gc.freeze()  # a full collection on one rank would hold up all the others
    gc.enable()
    if device.type == "cpu":
        keep_freed_memory()
    Trainer(engine, config, batches, channel).run()


def _report_own_warnings(channel: DriverChannel, step: int) -> None:
    """A kernel that falls back says so in a warning, which would be buried in the log."""
    show, package = warnings.showwarning, str(Path(__file__).parents[3])

    def report(message: Any, category: Any, filename: str, *rest: Any) -> None:
        show(message, category, filename, *rest)
        if category is UserWarning and filename.startswith(package):
            channel.send(event(step, "warning", str(message)))

    warnings.showwarning = report  # type: ignore[assignment]


class _MessageSender(threading.Thread):
    """Sends the channel's messages and heartbeats. If the loop hangs, it sends the loop's stack."""

    def __init__(self, channel: DriverChannel, relay: Any, rank: int) -> None:
        super().__init__(daemon=True)
        self._channel, self._relay, self._rank = channel, relay, rank
        self._loop_thread, self._done = threading.get_ident(), threading.Event()
        self._ticks, self._ticked = 0, time.monotonic()
        self.is_urgent = False
        node = ray.get_runtime_context().get_node_id()
        channel.send(WorkerStarted(node, socket.gethostname(), os.getpid()))

    def run(self) -> None:
        try:
            while not self._done.is_set():
                self._exchange()
                # If the first rank learns that it should stop, all do. The others can ask rarely.
                is_idle = self._rank and not (self._channel.outbox or self.is_urgent)
                self._done.wait(_HEARTBEAT_SECONDS * (5 if is_idle else 1))
            self._exchange()
        except Exception:
            traceback.print_exc()
            os._exit(1)  # messages are lost, so no later checkpoint could be committed

    def finish(self) -> None:
        self._done.set()
        self.join()

    def _exchange(self) -> None:
        channel, now, stack = self._channel, time.monotonic(), ""
        if channel.ticks != self._ticks:
            self._ticks, self._ticked = channel.ticks, now
        if now - self._ticked > _STACK_AFTER_SECONDS:
            frame = sys._current_frames().get(self._loop_thread)
            stack = "".join(traceback.format_stack(frame, limit=12))
        heartbeat = Heartbeat(channel.stage, channel.ticks, stack)
        reply = self._relay.exchange.remote(self._rank, heartbeat, channel.drain())
        channel.stop_requested, request = ray.get(reply)
        self.is_urgent |= request is not None
        channel.receive(request)
