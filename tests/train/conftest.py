import functools

import pytest

from tests.recipes import tiny_recipe
from tests.train import gloo


@pytest.fixture
def recipe(tmp_path):
    return functools.partial(tiny_recipe, tmp_path)


@pytest.fixture
def train(ranks, recipe):
    """Trains the tiny recipe with some overrides, and gives its run."""
    return lambda **overrides: gloo.train(ranks, recipe(**overrides))
