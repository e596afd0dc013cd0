"""Runs the real supervisor and the real loop in plain gloo processes, which start in no time."""

import multiprocessing
import os
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import wait
from types import SimpleNamespace

from headrace.models.errors import ModelError
from headrace.pipeline.data.rows import share_of
from headrace.pipeline.data.stream import Stream
from headrace.pipeline.errors import RunError, UserError
from headrace.pipeline.store.lease import Lease
from headrace.pipeline.tracking.progress import ProgressDisplay
from headrace.pipeline.train.driver.attempt import Attempt
from headrace.pipeline.train.driver.existing_run import open_run
from headrace.pipeline.train.driver.lease_renewer import LeaseRenewer
from headrace.pipeline.train.driver.notifier import Notifier
from headrace.pipeline.train.driver.preflight import prepare
from headrace.pipeline.train.driver.signals import Signals
from headrace.pipeline.train.driver.supervisor import Supervisor
from headrace.pipeline.train.layout import Layout
from tests.services import free_port


def _reuse_groups():
    """Each group keeps threads and sockets for good, and the tests make hundreds of meshes."""
    import torch.distributed as dist

    made, new_group = {}, dist.new_group

    def reused(*ranks, **options):
        if (key := repr((ranks, options))) not in made:
            made[key] = new_group(*ranks, **options)
        return made[key]

    dist.new_group = dist.device_mesh.new_group = reused


def join_group(rank, world, port):
    import torch
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)


def _serve(rank, world, port, pipe):
    join_group(rank, world, port)
    _reuse_groups()
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(rank, *arguments)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    """A group of processes for each world size, kept until a call fails."""

    def __init__(self):
        self._groups = {}
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["tests.train.preload"])

    def call(self, world, function, *arguments):
        if world not in self._groups:
            port = free_port()
            self._groups[world] = [self._start(rank, world, port) for rank in range(world)]
        pipes = [pipe for _, pipe in self._groups[world]]
        for pipe in pipes:
            pipe.send((function, arguments))
        results = {}
        try:
            while len(results) < world:
                ready = wait([pipe for pipe in pipes if pipe not in results], timeout=400)
                assert ready, "the ranks hang"
                for pipe in ready:
                    succeeded, results[pipe] = pipe.recv()
                    assert succeeded, results[pipe]
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for group in self._groups.values():
            for process, _ in group:
                process.kill()
        self._groups = {}

    def _start(self, rank, world, port):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(rank, world, port, theirs))
        process.start()
        theirs.close()
        return process, ours


def train_on_rank(rank, config, stream, channel=None):
    import torch

    from headrace.pipeline.train.engines.build import build_engine
    from headrace.pipeline.train.mesh import ParallelMesh
    from headrace.pipeline.train.messages import AttemptResult
    from headrace.pipeline.train.worker.channel import DriverChannel
    from headrace.pipeline.train.worker.trainer import Trainer

    recipe, mesh, is_own = config.recipe, ParallelMesh(config.layout), channel is None
    channel = channel or DriverChannel()

    def batches():
        if config.step == recipe.train.stop_at:
            return
        for batch in Stream(stream, config.cursor):
            yield replace(batch, rows=batch.rows[share_of(batch.size, mesh.dp_rank, mesh.dp_size)])
            if batch.step in (recipe.total_steps, recipe.train.stop_at):
                return

    try:
        engine = build_engine(config.spec, recipe, config.layout, mesh, torch.device("cpu"))
        Trainer(engine, config, batches(), channel).run()
    except Exception as error:
        is_expected = isinstance(error, RunError | UserError | ModelError)
        if not is_expected and (
            mesh.world_size > 1 or AttemptResult.of_error(error).kind == "crash"
        ):
            raise
        channel.fail(error)
    return channel.drain() if is_own else None


def train(ranks, recipe, start_job=None, first_attempt=None, second_attempt=None):
    """Starts or continues the run, and returns it. `start_job` scores `eval.tasks`.

    `first_attempt` takes the attempt and the stream, and runs it in place of `ranks`. So does
    `second_attempt`.
    """
    layout = Layout.of(recipe, recipe.cluster.device.replace("auto", "cpu"), _world(recipe), 1)

    class GlooAttempt(Attempt):
        def run(self, stream, resources, should_stop):
            number = int(self._config.attempt_id.partition(".")[2])
            if instead := {1: first_attempt, 2: second_attempt}.get(number):
                return instead(self, stream)
            for rank, messages in enumerate(
                ranks.call(layout.workers, train_on_rank, self._config, stream)
            ):
                for message in messages:
                    self.handle(rank, message)
            while not self.result():
                time.sleep(0.1)
            return self.result()

    prepared = prepare(recipe, *open_run(recipe))
    renewer = LeaseRenewer(Lease.acquire(prepared.run.storage), lambda: None, Signals())
    renewer.start()
    fixed = SimpleNamespace(
        wait_for_resources=lambda stop: layout, resize_reason=None, worker_resources={}
    )
    state, problem = "failed", None
    try:
        prepared.store()
        with (
            ProgressDisplay(open(os.devnull, "w"), print, recipe) as display,  # noqa: PTH123
            Notifier(recipe, prepared.run.url) as notifier,
        ):
            supervisor = Supervisor(prepared, fixed, renewer, display, notifier)
            supervisor.new_attempt, supervisor.start_job = GlooAttempt, start_job
            state = supervisor.run()
    except Exception as error:
        problem = str(error)
        raise
    finally:
        renewer.release(state, problem)
    return prepared.run


def _world(recipe):
    return 1 if recipe.cluster.workers == "auto" else recipe.cluster.workers
