#!/usr/bin/env python
"""The target of `ray job submit`. `jobs/pretrain.py ARGS` is `headrace train ARGS`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # runs uninstalled too
    from pipeline.cli.app import main

    main(["train", *sys.argv[1:]])
