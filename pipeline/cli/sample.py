"""`headrace sample`."""

import json
import math
import sys
from typing import Annotated

import typer

from headrace.pipeline.cli.arguments import (
    Device,
    Json,
    Model,
    OtherTokenizer,
    Precision,
    SpecialTokens,
)
from headrace.pipeline.errors import UserError
from headrace.pipeline.terminal import visible

Temperature = Annotated[float, typer.Option(min=0, help="Sampling temperature. 0 is greedy.")]
TopK = Annotated[int, typer.Option(min=0, help="Sample from the K likeliest tokens. 0 is off.")]
TopP = Annotated[float, typer.Option(help="Nucleus sampling threshold. 1 is off.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same text.")]


def command(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to continue; - reads stdin.")] = "",
    suffix: Annotated[
        str | None, typer.Option(help="Fill in the middle, between the prompt and this text.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Maximum tokens to generate.")] = 200,
    temperature: Temperature = 0.8,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a chat message.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="With --chat: the system prompt.")] = None,
    special_tokens: SpecialTokens = "text",
    device: Device = "auto",
    precision: Precision = "fp32",
    tokenizer: OtherTokenizer = None,
    as_json: Json = False,
) -> None:
    """Generate text from a model.

    Example: headrace sample runs/demo --prompt "def "
    """
    refuse_bad_sampling(temperature, top_p)
    if system is not None and not chat:
        raise UserError("--system goes with --chat.")
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if chat and not prompt:
        raise UserError("--chat needs a message: give --prompt.")
    from headrace.models.weights import load_model
    from headrace.pipeline.evaluate.generate import Sampling
    from headrace.pipeline.evaluate.prompts import prompt_ids
    from headrace.pipeline.evaluate.stream import TextStream
    from headrace.pipeline.loading.devices import PRECISIONS, choose_device
    from headrace.pipeline.loading.saved_model import open_model

    torch_device, saved = choose_device(device), open_model(model)
    text_tokenizer = saved.text_tokenizer(tokenizer)
    stream = TextStream(
        prompt_ids(
            text_tokenizer,
            prompt,
            chat=chat,
            system=system,
            suffix=suffix,
            special_tokens=special_tokens,
        ),
        load_model(saved.spec, saved.weights, torch_device, PRECISIONS[precision]),
        text_tokenizer,
        Sampling(temperature, top_k, top_p),
        max_tokens=max_tokens,
        seed=seed,
    )
    if as_json:
        text = "".join(stream)
        print(
            json.dumps(
                {"prompt": prompt, "text": text, "tokens": stream.tokens, "ended": stream.ended}
            )
        )
    else:
        show_generated("" if chat else prompt)
        for text in stream:
            show_generated(text)
        show_generated(suffix or "")
        print(flush=True)
    if notice := stream.context_notice():
        typer.echo(notice, err=True)


def refuse_bad_sampling(temperature: float, top_p: float) -> None:
    if not 0 < top_p <= 1:
        raise UserError(f"--top-p must be above 0 and at most 1, not {top_p}.")
    if not math.isfinite(temperature):
        raise UserError(f"--temperature must be a finite number, not {temperature}.")


def show_generated(text: str) -> None:
    if sys.stdout.isatty():  # a model can write anything, escape sequences included
        text = visible(text)
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
