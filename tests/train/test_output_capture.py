"""What the user sees of the captured output when the process ends, in order or not."""

import os
import subprocess
import sys
import textwrap

import pytest

RAY_ERROR = "[2026-01-01 12:00:00,000 C 12 34] core_worker.cc:56: Check failed: "


def captured(code, before="", **environment):
    program = (
        "import os, signal, sys\n"
        "from headrace.pipeline.train.driver.output_capture import OutputCapture\n"
        f"{before}with OutputCapture(verbose=False) as output:\n"
        f"{textwrap.indent(code, '    ')}\n"
        "sys.stdout.buffer.write(output.content())"
    )
    command, environment = [sys.executable, "-c", program], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def test_an_orderly_exit_keeps_every_line_and_says_nothing():
    done = captured(f"for n in range(15_000): print(n, {RAY_ERROR!r})")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "".join(f"{n} {RAY_ERROR}\n" for n in range(15_000)) + "\n"


@pytest.mark.parametrize("ending", ["os._exit(1)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_an_abrupt_exit_shows_rays_last_errors_masked_and_as_text(ending):
    last = f"\n{RAY_ERROR}a-long-secret \x1b[2J\n0  stack frame\n"
    code = f"sys.stderr.write('other text' * 50_000 + {last!r})\n{ending}"
    first, *rest = captured(code, HF_TOKEN="a-long-secret").stderr.splitlines()
    assert first.startswith("Error: Headrace ended abruptly")
    assert rest == [f"Ray logged: {RAY_ERROR}*** \\x1b[2J"]


def test_the_capture_outlives_its_reporter():
    done = captured("output._reporter.kill()\noutput._reporter.wait()\nprint('x\\n' * 10_000)")
    assert (done.returncode, done.stderr, done.stdout.count("x\n")) == (0, "", 10_000)


def test_a_caller_may_have_thousands_of_open_files():
    before = (
        "import resource\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))\n"
        "files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]\n"
    )
    assert captured("os._exit(1)", before).stderr.startswith("Error: Headrace ended abruptly")
