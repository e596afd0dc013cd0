"""Headrace installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.services import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that a build leaves nothing in this one."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=all"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs(no_cluster, repository, tmp_path, origin):
    venv.create(tmp_path / "env", symlinks=True)
    python, pip = tmp_path / "env/bin/python", [sys.executable, "-m", "pip"]
    package = f"git+file://{repository}"
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", f"--wheel-dir={tmp_path}", repository)
        (package,) = tmp_path.glob("headrace-*.whl")
    run(*pip, f"--python={python}", "install", "--no-deps", package)
    # The dependencies are borrowed, but not their .pth files, one of which names the checkout.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    assert str(site) in run(python, "-c", "import pipeline; print(pipeline.__file__)", **options)
    shown = run(tmp_path / "env/bin/headrace", "train", "train.steps=10", **options)
    assert "Held-out loss" in shown
    assert (tmp_path / "runs/mlflow.db").exists()
    assert list(site.glob("headrace-*/licenses/LICENSE"))
