import shutil
from pathlib import Path

import pytest

from tests.commands import Project
from tests.faults.proxy import Proxy
from tests.recipes import tiny_recipe
from tests.train import gloo

STEPS = 450
"""More than the ranks fetch ahead. They take 90 s while the file `slow` exists."""
RUN = {"train.steps": STEPS, "model.dropout": 0.1, "optim.lr": 1e-3, "checkpoint.every": 10}


class PacedProject(Project):
    def __init__(self, folder, environment):
        super().__init__(folder, environment)
        shutil.copy(Path(__file__).with_name("paced.py"), folder)
        (folder / "slow").touch()

    def launch(self, *overrides):
        keys = [f"{key}={value}" for key, value in RUN.items()]
        return super().launch("model.arch=paced:Paced", *keys, *overrides)

    def hurry(self):
        (self.folder / "slow").unlink()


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
