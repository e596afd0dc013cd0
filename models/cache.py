"""The key-value cache, or recurrent state, that a model keeps during one generation.

These are plain classes because module hooks may copy lists and dicts among the arguments,
and an update to the copy would be lost.
"""

from collections import defaultdict
from typing import Any


class LayerCache:
    """One layer's keys and values, or its recurrent state. `None` before the first call."""

    def __init__(self) -> None:
        self.state: Any = None


class Cache:
    """Pass the same one to each call, with only the tokens that the model has not yet seen."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: defaultdict[int, LayerCache] = defaultdict(LayerCache)

    def layer(self, index: int) -> LayerCache:
        return self._layers[index]
