"""An emergency save must get by with copies, since the GPU may be stuck in a collective."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace.pipeline.train.engines.build import build_engine
from headrace.pipeline.train.mesh import ParallelMesh
from headrace.pipeline.train.messages import EmergencyRequest, StateHeld, StateSaved
from headrace.pipeline.train.worker import emergency_writer
from headrace.pipeline.train.worker.channel import DriverChannel
from headrace.pipeline.train.worker.trainer import Trainer
from tests.cuda.case import Case, _attempt_config, _batches, _load
from tests.cuda.other_ranks import join_as_rank_0


class GpuOperations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and any(getattr(a, "is_cuda", False) for a in tree_leaves(args)):
            self.seen.add((function.__name__, torch.cuda.current_stream().cuda_stream != 0))
        return function(*args, **(kwargs or {}))


def save_in_step_3(line):
    def fail_in_step_3(context):
        if context.step == 3:
            raise ConnectionError

    case, channel, device = Case.parse(line), DriverChannel(), torch.device("cuda", 0)
    with tempfile.TemporaryDirectory() as folder:
        config = _attempt_config(case, folder)
        Path(config.run_url).mkdir()
        join_as_rank_0(case.ranks, config.collective_timeout)
        mesh = ParallelMesh(config.layout, config.collective_timeout)
        engine = build_engine(config.spec, config.recipe, config.layout, mesh, device)
        _load(engine, config, channel)
        loop = Trainer(engine, config, _batches(config), channel)
        loop.callbacks.evaluator.before_step = fail_in_step_3
        with pytest.raises(ConnectionError):
            loop.run()
        channel.drain()
        # On this thread, where the operations can be watched.
        inline = SimpleNamespace(Thread=lambda target, daemon: SimpleNamespace(start=target))
        emergency_writer.threading = inline
        with GpuOperations() as operations:
            channel.receive(EmergencyRequest())
            channel.receive(EmergencyRequest(2, {0: (0, 1)}))
    held, saved = channel.drain()
    assert isinstance(held, StateHeld), held
    assert isinstance(saved, StateSaved), saved
    assert held.step == saved.manifest.step == 2
    assert operations.seen == {("copy_.default", True), ("_to_copy.default", True)}


@pytest.mark.parametrize("keys", ["cluster.zero=0", "cluster.zero=3 cluster.replicas=2"])
def test_it_only_copies_and_on_a_stream_of_its_own(processes, keys):
    processes.submit(save_in_step_3, f"demo --ranks 4 train.compile=false {keys}").result()
