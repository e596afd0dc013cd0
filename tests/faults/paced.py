"""A user's own model, copied into the project, that obeys files in the working directory."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from headrace.models.gpt import GPT


class Paced(GPT):
    passes = 0

    def hidden(self, tokens, documents=None, cache=None):
        if Path("slow").exists():
            # Ever slower, so that on a busy machine the run still outlasts what the test does.
            self.passes += 1
            time.sleep(max(0.2, self.passes / 150))
            if os.environ.get("RANK") == "0":
                with Path("passes").open("a") as passes:
                    passes.write(".")
        # Only one rank: if most of them lagged, none would stand out.
        if os.environ.get("LAGS") and os.environ["LOCAL_RANK"] == "0":
            time.sleep(0.05)
        if Path("hang").exists() and dist.get_rank() == dist.get_world_size() - 1:
            Path("hang").unlink()
            stuck_for_good()
        if Path("die").exists() and dist.get_rank() == 0:
            Path("die").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if Path("greedy").exists():
            torch.empty(2**60, dtype=torch.uint8)
        if Path("flaky").exists():
            raise RuntimeError("the device fell over")
        return super().hidden(tokens, documents, cache)


def stuck_for_good():
    time.sleep(10**6)
