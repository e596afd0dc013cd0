"""The version of everything a run stores. Raise it with any change that old code would misread."""

from typing import Any

from pipeline.errors import UserError

FORMAT_VERSION = 1


def refuse_newer(document: dict[str, Any], where: str) -> None:
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{where} has format version {version}, and this Headrace reads up to "
            f"version {FORMAT_VERSION}. Upgrade Headrace."
        )
