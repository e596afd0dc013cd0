"""Keeps text from corpora, models and errors from steering the terminal that shows it."""

import re

# Control characters but for tab and newline, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()  # a file's name may not be UTF-8
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
