"""The names of all that Headrace writes in a run's folder, in formats 1 and 2.

A file of any other name is the user's, wherever it lies, and is never deleted.
"""

import re

from headrace.pipeline.store.storage import Storage

FOLDERS = (
    *("checkpoints", "journal", "logs", "results", "profiles", "tokenizer", "backup", "launches"),
)
FILES = ("run.json", "recipe.yaml", "inputs.json", "rollbacks.json", "mlflow.json", "report.html")

# Headrace's own, and those that transformers saves.
_TOKENIZER_FILES = (
    *("headrace_tokenizer.json", "ranks.tiktoken", "tokenizer.json", "tokenizer_config.json"),
    *("chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
)
_ATTEMPT = r"[\d.]+"
_IN_CHECKPOINT = (
    r"manifest\.json",
    rf"{_ATTEMPT}-rank\d{{5,}}-(emergency-)?(\d+|state|weights\d+)\.safetensors",
    rf"{_ATTEMPT}-ranks-[0-9a-f]{{16}}\.npz",
)
_OWN = re.compile(
    "|".join(
        [
            *map(re.escape, FILES),
            r"backup/(run\.json|recipe\.yaml|inputs\.json|rollbacks\.json)",
            rf"(backup/)?tokenizer/({'|'.join(map(re.escape, _TOKENIZER_FILES))})",
            rf"checkpoints/step-\d{{8,}}/({'|'.join(_IN_CHECKPOINT)})",
            r"journal/(index|bookmark-(mlflow|report))\.json",
            rf"journal/{_ATTEMPT}/(attempt\.json|\d{{7,}}-\d{{7,}}-step-\d{{8,}}\.jsonl)",
            r"launches/\d{6,}\.(json|stop)",
            r"logs/\d{6,}\.log",
            r"profiles/step-\d{8,}\.json\.gz",
            r"results/\d{19}\.json",  # the time in nanoseconds
            r"\.probe-[0-9a-f]{32}",
        ]
    )
)
_STAGED = re.compile(r"(.*/)?\.([^/]+)\.[0-9a-f]{8}\.part")
_SIGN_OF_A_LAUNCH = re.compile(r"launches/\d{6}\.json|journal/\d{6}\.\d{6}/attempt\.json")


def final_key(key: str) -> str:
    """For the temporary file of a write that was killed, the key that it was to get."""
    staged = _STAGED.fullmatch(key)
    return (staged[1] or "") + staged[2] if staged else key


def is_own(key: str) -> bool:
    return bool(_OWN.fullmatch(final_key(key)))


def was_launched(storage: Storage) -> bool:
    """Every release takes the lease before it writes anything else."""
    keys = (key for folder in ("launches", "journal") for key in storage.sizes(folder))
    return any(map(_SIGN_OF_A_LAUNCH.fullmatch, keys))
