"""Trains `RECIPE key=value...` with no Ray and no faults, in the time that the other run leaves."""

import contextlib
import os
import sys

from headrace.pipeline.config.load import load_recipe
from tests.train import gloo

if __name__ == "__main__":
    os.nice(15)
    with contextlib.closing(gloo.Ranks()) as ranks:
        gloo.train(ranks, load_recipe(sys.argv[1], sys.argv[2:]))
