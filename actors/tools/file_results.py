"""A tool's result that comes with files."""

import mimetypes
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

import attrs

from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.values import file_types
from cellkeep.store_sqlite.values.errors import InvalidRequestError


class File(TypedDict):
    data: bytes
    media_type: str
    name: str | None


def _as_files(given: Iterable[bytes | os.PathLike[str] | Mapping[str, Any]]) -> tuple[File, ...]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidRequestError("files must be a list, as in files=[path].")
    return tuple(map(_as_file, given))


def _as_file(given: object) -> File:
    if isinstance(given, os.PathLike):
        given = {"data": Path(given).read_bytes(), "name": Path(given).name}
    fields: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"data": given}
    data, name, media_type = (fields.pop(key, None) for key in ("data", "name", "media_type"))
    are_texts = isinstance(name, str | None) and isinstance(media_type, str | None)
    if fields or not (are_texts and isinstance(data, bytes | bytearray | memoryview)):
        raise InvalidRequestError(
            "A file is a Path, bytes, or a dict of data (bytes), media_type and name, but not"
            f" {given!r:.80}."
        )
    data = bytes(data)
    by_name = mimetypes.guess_type(name or "")[0]
    media_type = media_type or file_types.by_signature(data) or by_name or artifacts.BYTES
    return File(data=data, media_type=artifacts.checked_media_type(media_type), name=name)


@attrs.frozen
class ToolResult:
    """Return this from a tool to show the model images, PDFs or text files beside `value`.

    Each file is a `Path`, bytes, or a dict of `data` (bytes) with an optional `media_type` and
    `name`. A path is read at once. The files are stored as artifacts, with the result.
    """

    value: Any
    files: tuple[File, ...] = attrs.field(default=(), converter=_as_files, repr=False)
