"""`headrace doctor` runs all of its GPU code through.

The null GPU computes nothing, so its verdicts on values and speed mean nothing.
"""

import json
import os
import subprocess
import sys

import pytest


@pytest.mark.starts_ray
def test_doctor_on_two_gpus(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "headrace", "doctor", "--json"],
        cwd=tmp_path,
        env=os.environ | {"NULLGPU_COUNT": "2"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    checks = json.loads(done.stdout)["checks"]
    passed = {check["name"]: check["detail"] for check in checks if check["ok"]}
    assert passed["CUDA"].startswith("2 GPUs; torch has CUDA 13")
    assert "Triton" in passed["compiler"]
    rates = [check["detail"] for check in checks if check["name"] == "matmul"]
    assert [detail.split(" (")[0] for detail in rates] == ["GPU 0", "GPU 1"]
    assert all("H100" in detail and "TFLOP/s" in detail for detail in rates)
    failed = {check["name"]: check["detail"] for check in checks if not check["ok"]}
    assert "gave a wrong sum" in failed.pop("all-reduce")
    assert [check["name"] for check in checks].count("all-reduce") == 1  # and no rank raised
    failed.pop("matmul", None)  # two timings of nothing may differ
    failed.pop("kernel: variable-length attention", None)  # its shapes depend on values
    assert failed == {}
    assert passed.keys() >= {"kernel: fused loss", "kernel: FlexAttention", "kernel: fp8"}
