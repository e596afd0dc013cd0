import shutil
from pathlib import Path

import pytest
import torch

from tests.commands import Project
from tests.faults.proxy import Proxy
from tests.recipes import tiny_recipe
from tests.services import wait_until
from tests.train import gloo

STEPS = 200
"""They take minutes while the file `slow` exists."""
RUN = {"train.steps": STEPS, "model.dropout": 0.1, "optim.lr": 1e-3, "checkpoint.every": 10}
# Every step has five rows. But the ranks fetch ahead by the final batch size, and with this one
# that is a few steps, so they soon notice a fault in the data stage.
RUN |= {"train.batch_size": 8192, "train.ramp.start": 5, "train.ramp.every": 10**6}


class PacedProject(Project):
    def __init__(self, folder, environment):
        super().__init__(folder, environment)
        shutil.copy(Path(__file__).with_name("paced.py"), folder)
        (folder / "slow").touch()
        (folder / "passes").touch()

    def launch(self, *overrides, **options):
        keys = [f"{key}={value}" for key, value in RUN.items()]
        return super().launch("model.arch=paced:Paced", *keys, *overrides, **options)

    def hurry(self):
        (self.folder / "slow").unlink()

    def wait_for_steps(self, count):
        """Until the first rank has begun so many more, whatever the storage does."""
        passes = self.folder / "passes"
        before = passes.stat().st_size
        wait_until(lambda: passes.stat().st_size >= before + count)


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, the threads of a reference loop would mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def project(cluster, tmp_path):
    paced = PacedProject(tmp_path, {"RAY_ADDRESS": cluster.address})
    yield paced
    paced.close()


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The same run with no failure, by number of workers."""
    runs, folder = {}, tmp_path_factory.mktemp("undisturbed")

    def run_on(workers):
        if workers not in runs:
            ranks, keys = gloo.Ranks(), {"name": f"on-{workers}", "cluster.workers": workers}
            runs[workers] = gloo.train(ranks, tiny_recipe(folder, **RUN, **keys))
            ranks.close()
        return runs[workers]

    return run_on


@pytest.fixture
def proxy_to():
    proxies = []
    yield lambda url: proxies.append(Proxy(url)) or proxies[-1]
    for proxy in proxies:
        proxy.close()
