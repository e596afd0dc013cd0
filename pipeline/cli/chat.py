"""`headrace chat`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.pipeline.cli.arguments import Device, Model, OtherTokenizer, Precision, SpecialTokens
from headrace.pipeline.cli.sample import (
    Seed,
    Temperature,
    TopK,
    TopP,
    refuse_bad_sampling,
    show_generated,
)
from headrace.pipeline.errors import UserError
from headrace.pipeline.terminal import visible

if TYPE_CHECKING:
    from headrace.pipeline.evaluate.chat import Conversation


def command(
    model: Model,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Maximum tokens in a reply.")] = 1024,
    temperature: Temperature = 0.8,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    special_tokens: SpecialTokens = "text",
    device: Device = "auto",
    precision: Precision = "fp32",
    tokenizer: OtherTokenizer = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each reply as JSON.")] = False,
) -> None:
    """Chat with a model in the terminal.

    Each line is one message. /reset starts a new conversation, and /exit or Ctrl-D quits.

    Example: headrace chat runs/tuned --system "Answer briefly."
    """
    refuse_bad_sampling(temperature, top_p)
    from headrace.models.weights import load_model
    from headrace.pipeline.evaluate.chat import Conversation
    from headrace.pipeline.evaluate.generate import Sampling
    from headrace.pipeline.loading.devices import PRECISIONS, choose_device
    from headrace.pipeline.loading.saved_model import open_model

    torch_device, saved = choose_device(device), open_model(model)
    text_tokenizer = saved.text_tokenizer(tokenizer)
    if text_tokenizer.chat_template is None:
        raise UserError(
            f"The tokenizer {text_tokenizer.name} has no chat template. Continue text with "
            "`headrace sample`, or train on a source with format: chat."
        )
    conversation = Conversation(
        load_model(saved.spec, saved.weights, torch_device, PRECISIONS[precision]),
        text_tokenizer,
        Sampling(temperature, top_k, top_p),
        max_tokens=max_tokens,
        seed=seed,
        system=system,
        special_tokens=special_tokens,
    )
    for message in _messages():
        if message.strip() == "/reset":
            conversation.reset()
        elif as_json:
            list(conversation.say(message))
            print(json.dumps(asdict(conversation.last)), flush=True)
        else:
            _show_reply(conversation, message)


def _messages() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and history
        typer.echo("/reset starts over, and /exit or Ctrl-D ends. Ctrl-C stops a reply.", err=True)
    while True:
        try:
            line = input("> " if is_typed and sys.stdout.isatty() else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise UserError("The message is not valid UTF-8.") from None
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line


def _show_reply(conversation: "Conversation", message: str) -> None:
    """Reasoning goes to standard error, so that standard output holds the replies alone."""
    is_reasoning = False
    try:
        for part, text in conversation.say(message):
            if part == "reasoning":
                label = "" if is_reasoning else "Thinking: "
                typer.secho(label + visible(text), nl=False, err=True, dim=True)
            else:
                typer.echo("\n\n" * is_reasoning, nl=False, err=True)
                show_generated(text)
            is_reasoning = part == "reasoning"
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        typer.echo("\nStopped. That turn is forgotten.", err=True)
        return
    typer.echo("\n" * is_reasoning, nl=False, err=True)
    print(flush=True)
    reply = conversation.last
    if reply.dropped_turns:
        typer.echo(
            f"The context is full, so the first {reply.dropped_turns} of the turns went.", err=True
        )
    if not reply.ended:
        typer.echo(f"The reply was cut at {len(reply.tokens):,} tokens (--max-tokens).", err=True)
