"""From what a user typed to the ids that a model continues."""

from itertools import takewhile

from pipeline.data.tokenizers import Tokenizer
from pipeline.errors import UserError


def prompt_ids(
    tokenizer: Tokenizer, text: str, *, chat: bool = False, system: str | None = None
) -> list[int]:
    """The ids that transformers would give the prompt. An empty one is end-of-text."""
    try:
        f"{text}{system}".encode()
    except UnicodeEncodeError:
        raise UserError("The prompt is not valid UTF-8.") from None
    if chat:
        if tokenizer.chat_template is None:
            raise UserError(
                f"The tokenizer {tokenizer.name} has no chat template. "
                "Leave --chat out, or train on a source with format: chat."
            )
        messages = [{"role": "system", "content": system}] if system else []
        return list(tokenizer.chat_prompt([*messages, {"role": "user", "content": text}]).tolist())
    return [*opening_ids(tokenizer), *tokenizer.encode(text).tolist()] or [tokenizer.eot]


def opening_ids(tokenizer: Tokenizer) -> list[int]:
    """What a Hugging Face tokenizer puts before every text, such as Llama's BOS."""
    description = tokenizer.files().get("tokenizer.json")
    if description is None or b"TemplateProcessing" not in description:
        return []
    import tokenizers

    pipeline = tokenizers.Tokenizer.from_buffer(description)
    pipeline.no_padding()
    probe = pipeline.encode("a")
    return probe.ids[: len(list(takewhile(bool, probe.special_tokens_mask)))]
