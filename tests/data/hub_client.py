"""What the hub tests run in the client's process."""

import pytest

from tests.data.servers import Hub
from tests.data.streams import spec_for


def loaded_by_datasets(subset, split, revision):
    from datasets import load_dataset

    rows = load_dataset(Hub.NAME, subset, split=split, revision=revision, streaming=True)
    return sorted(row["text"] for row in rows)


def pin_without_token(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("HF_TOKEN")
        return spec_for(source)
