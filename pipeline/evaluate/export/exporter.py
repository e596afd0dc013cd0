"""The steps of an export. Each frees its copy of the weights before the next one starts."""

import contextlib
import ctypes
import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from safetensors import SafetensorError
from torch import Tensor

from headrace.models.conversion import as_transformers
from headrace.models.weights import Weights, parameter_shapes
from headrace.models.zoo import ModelSpec, build_skeleton
from headrace.pipeline.errors import RunError, UserError
from headrace.pipeline.evaluate.export import card, checks
from headrace.pipeline.evaluate.export.destination import Destination
from headrace.pipeline.evaluate.export.model_files import write_for_headrace, write_for_transformers
from headrace.pipeline.evaluate.export.tokenizer_files import write_tokenizer
from headrace.pipeline.loading.saved_model import SavedModel


@dataclass(frozen=True)
class Export:
    url: str
    logit_difference: float
    """The largest difference between the original's logits and the reloaded model's."""
    loader: str
    """Python that loads it."""
    caveats: list[str]
    """Where plain transformers or llama.cpp has no equivalent."""


def export(
    saved: SavedModel,
    out: str,
    *,
    tokenizer_name: str | None = None,
    dtype: torch.dtype = torch.float32,
    shard_bytes: int = 2 * 10**9,
    overwrite: bool = False,
) -> Export:
    """Writes `saved` to a folder or bucket, once the files have been reloaded and checked."""
    destination = Destination(out, overwrite=overwrite)
    spec, tokenizer = saved.spec, saved.text_tokenizer(tokenizer_name)
    weights = _RoundedWeights(spec, saved.weights, dtype)
    converted = as_transformers(spec, weights)
    context = spec.context if build_skeleton(spec).bounded_context else None
    with destination.staging() as folder, _quiet_transformers():
        expected = checks.own_logits(spec, weights)
        _release_memory()
        try:
            if converted:
                write_for_transformers(*converted, tokenizer, dtype, shard_bytes, folder)
            else:
                write_for_headrace(spec, weights, dtype, shard_bytes, folder)
        except SafetensorError as error:
            raise RunError(f"The export to {destination.url} failed: {error}") from None
        _release_memory()
        difference = checks.check_model(folder, spec, expected, in_transformers=bool(converted))
        tokenizer_class = None
        if write_tokenizer(tokenizer, context, folder):
            tokenizer_class = checks.check_tokenizer(folder, tokenizer)
        instructions = card.LoadInstructions(spec.arch, bool(converted), tokenizer_class)
        shapes = parameter_shapes(converted[0] if converted else spec).values()
        name = destination.url.rpartition("/")[2]
        text = card.model_card(saved, tokenizer, instructions, name, sum(map(math.prod, shapes)))
        (folder / "README.md").write_text(text, encoding="utf-8")
    caveats = instructions.caveats()
    if spec.arch == "gpt" and spec.options["mlp_width"] != 4 * spec.options["width"]:
        caveats.append("llama.cpp cannot load it: it takes GPT-2's MLP to be four times the width.")
    if spec.arch == "llama" and spec.options.get("sliding_window"):
        caveats.append("llama.cpp's converter drops the sliding window, so results would differ.")
    return Export(destination.url, difference, instructions.code(destination.url), caveats)


class _RoundedWeights:
    """Parameters as they will be stored, so that the check measures mistakes and not rounding."""

    def __init__(self, spec: ModelSpec, weights: Weights, dtype: torch.dtype) -> None:
        self._weights, self._dtype = weights, dtype
        self._parameters = dict(build_skeleton(spec).named_parameters())

    def tensor(self, name: str) -> Tensor:
        value = self._weights.tensor(name)
        if name not in self._parameters or not value.is_floating_point():
            return value
        rounded = value.to(self._dtype)
        if not all(bound.isfinite() for bound in rounded.aminmax()):
            raise UserError(f"{name} is not finite in {self._dtype}, so nothing was exported.")
        return rounded.float()


def _release_memory() -> None:
    """Returns freed pages to the system. glibc would keep them, and double the peak."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its progress bars and warnings would be about the staging folder."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
