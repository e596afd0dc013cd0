"""How fast a device can multiply, for model FLOPs utilization (MFU)."""

import time

import torch

# The makers' dense bf16 TFLOP/s. The first name that matches counts.
_GPUS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}


def peak_flops(device: torch.device) -> float:
    """From the table, or else measured on a large matrix product. 0 if unknown."""
    if device.type == "cpu":
        return _measured(torch.ones(512, 512))
    if device.type != "cuda":
        return 0.0
    name = torch.cuda.get_device_name(device)
    listed = next((rate * 1e12 for model, rate in _GPUS.items() if model in name), None)
    return listed or _measured(torch.ones(4096, 4096, dtype=torch.float16, device=device))


def _measured(matrix: torch.Tensor) -> float:
    seconds = []
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return float(2 * len(matrix) ** 3 / min(seconds))
