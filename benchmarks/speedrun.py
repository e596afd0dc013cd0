"""`speedrun` on a small corpus: what each technique gains, and whether that carries over.

Each comparison is a sweep in the working folder, so the same command continues it.
"""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import headrace
from benchmarks._jobs import print_table, write_split
from headrace.pipeline.config.load import load_recipe

Keys = dict[str, Any]

# The setting in which nanochat was measured. This MLP keeps to its 9.4 MFLOP a token.
SMALL: Keys = {"size": 4, "model.width": 128, "model.mlp_width": 336, "data.seq_len": 256}
SMALL |= {"train.steps": 500, "train.batch_size": 8, "cluster.zero": 0, "sample.every": 0}
SMALL |= {"eval.every": 500, "eval.holdout": 0, "eval.max_tokens": "120k"}
MANUALS: Keys = {"data.sources": [{"path": "train.jsonl"}], "data.tokenizer": "tokenizer"}
MANUALS |= {"eval.sources": [{"path": "held.jsonl"}]}
PLAYS: Keys = {"data.sources": [{"path": "train.txt"}], "data.tokenizer": "bytes"}
PLAYS |= {"eval.sources": [{"path": "held.txt"}]}
CODE: Keys = {"data.sources": [{"builtin": "python-source"}], "data.tokenizer": "tokenizer"}
CODE |= {"eval.holdout": 0.05}

TIED: Keys = {"model.tie_embeddings": True, "optim.groups": []}
OLD_MODEL: Keys = TIED | {"model.init": "gpt2"}
FIRST_RELEASE = OLD_MODEL | {"model.rope_base": 10_000}
BOTH = {"0.1.0": FIRST_RELEASE, "speedrun": {}}
WITHOUT = {
    "init: fan_in": {"model.init": "fan_in"},
    "A tied head, at the common rate": TIED,
    "That, and init: gpt2": OLD_MODEL,
    "RoPE base 10,000": {"model.rope_base": 10_000},
    "0.1.0": FIRST_RELEASE,
}
RATES = {
    f"Width {width}, lr_factor {factor}": {"model.width": width, "optim.lr_factor": factor}
    for width in (64, 256)
    for factor in (1.0, 2.0, 4.0, 8.0, 16.0)
}
BYTES: Keys = {"data.tokenizer": "bytes"}
SHORT: Keys = {"size": 2, "model.mlp_width": 0, "data.seq_len": 128, "train.steps": 300}

COMPARISONS: dict[str, tuple[Keys, dict[str, Keys], int]] = {
    "seeds": (MANUALS, {"speedrun": {}}, 3),
    "techniques": (MANUALS, WITHOUT, 1),
    "code": (CODE, BOTH, 1),
    "plays": (PLAYS, BOTH, 1),
    "size": (MANUALS | {"size": 3, "model.width": 192, "model.mlp_width": 0}, BOTH, 1),
    "rates": (MANUALS | BYTES | SHORT, RATES, 1),
}
"""The keys that all variants share, those of each, and the number of seeds."""


def write_manuals(packages: Path) -> None:
    """The start of each page of some unpacked Debian manuals, and a tokenizer for them."""
    pages = sorted(packages.glob("usr/share/doc/*/html/_sources/**/*.txt"))
    if not pages:
        raise SystemExit(f"{packages} holds no unpacked linux-doc or python3-doc package.")
    texts = [page.read_text("utf-8", errors="replace")[:6000] for page in pages]
    held = {text for text in texts if zlib.crc32(text.encode()) % 64 == 0}  # copies stay together
    for name, is_held in (("train", False), ("held", True)):
        lines = [json.dumps({"text": text}) for text in texts if (text in held) == is_held]
        Path(f"{name}.jsonl").write_text("\n".join(lines) + "\n")
    learner, end = ByteLevelBPETokenizer(), "<|endoftext|>"
    trained_on = [text for text in texts if text not in held]
    learner.train_from_iterator(trained_on, 4096, special_tokens=[end], show_progress=False)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=learner._tokenizer, eos_token=end)
    wrapped.save_pretrained("tokenizer")


def compare(name: str) -> None:
    shared, variants, seeds = COMPARISONS[name]
    keys = SMALL | shared | {"name": name}
    varied = list(dict.fromkeys(key for changes in variants.values() for key in changes))
    recipe = load_recipe("speedrun", keys).model_dump(mode="json")
    recipe["model"] = {"tie_embeddings": False} | recipe["model"]

    def value(changes: Keys, key: str) -> Any:
        section, field = key.split(".")
        return changes[key] if key in changes else recipe[section][field]

    settings = [[value(changes, key) for key in varied] for changes in variants.values()]
    grid = {",".join(varied): settings} if varied else {}
    trials = headrace.sweep("speedrun", keys, grid=grid, seeds=seeds)["trials"]
    labels = [label for label in variants for _ in range(seeds)]
    print_table(
        ["Variant", "Run", "Held-out loss"],
        (
            [label, Path(trial["run"]).name, f"{trial['eval_loss']:.4f}"]
            for label, trial in zip(labels, trials, strict=True)
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="*", help=f"any of {', '.join(COMPARISONS)}")
    parser.add_argument("--manuals", type=Path, help="first make the corpus from this folder")
    parser.add_argument("--plays", type=Path, help="first make the corpus of plays from this file")
    options = parser.parse_args()
    if unknown := set(options.comparisons) - COMPARISONS.keys():
        parser.error(f"there is no comparison named {min(unknown)}")
    if options.manuals:
        write_manuals(options.manuals)
    if options.plays:
        write_split(options.plays.read_text("utf-8"), Path())
    for name in options.comparisons:
        compare(name)


if __name__ == "__main__":
    main()
