"""The same documents in every format, written by other libraries than the ones that read them."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.data.streams import jsonl, write


def delimited(documents, delimiter=",", header=("id", "text")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *enumerate(documents)])
    return text.getvalue().encode()


def parquet(documents, rows=7, **columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns or {"text": documents}), sink, row_group_size=rows)
    return sink.getvalue()


def arrow(documents, opener=pa.ipc.new_stream):
    sink, table = io.BytesIO(), pa.table({"text": documents})
    with opener(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=9)
    return sink.getvalue()


FORMATS = {
    "jsonl": jsonl,
    "ndjson": jsonl,
    "json": lambda documents: json.dumps([{"text": d} for d in documents], indent=1).encode(),
    "csv": delimited,
    "tsv": lambda documents: delimited(documents, "\t"),
    "parquet": parquet,
    "arrow": arrow,
    "feather": lambda documents: arrow(documents, pa.ipc.new_file),
    "txt": lambda documents: "\n".join(documents).encode(),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
EXTENSIONS = [kind + suffix for kind in FORMATS for suffix in COMPRESSORS]


def save(folder, name, documents):
    """By the name's extensions. A text file gets a document on each line."""
    _, kind, *suffix = name.split(".")
    compress = COMPRESSORS["".join(f".{part}" for part in suffix)]
    return write(folder / name, compress(FORMATS[kind](documents)))
