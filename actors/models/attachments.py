"""An attached file as a model is shown it: an image or a PDF, text, or a note that says why not."""

import base64
import email.message
import re

import attrs

from cellkeep.actors.models.model import ModelRequest
from cellkeep.store_sqlite.values.errors import NotFoundError, StorageError
from cellkeep.store_sqlite.values.records import Part

# Providers refuse a file whose bytes are not of the type that it claims, so the bytes decide.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
# Browsers on Windows call a CSV file Excel's, and give no type to one whose ending they don't know.
_MAY_BE_TEXT = re.compile(
    r"^text/|(json|jsonl|xml|yaml|toml|csv|sql|script|x-sh|x-tex|rfc822|ms-excel|octet-stream)$"
)
_LARGEST_FILE = 20 * 1024 * 1024
_LONGEST_TEXT_FILE = 200_000
# An image costs about 1,500 tokens. At 40 bytes to a character, the default window holds 16 MB.
_CHARACTERS_PER_IMAGE = 6000
_BYTES_PER_CHARACTER = 40


@attrs.frozen
class Attachment:
    media_type: str
    base64: str

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def type_by_signature(data: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if re.match(start, data)), None)


def label(part: Part) -> str:
    return f"The file {part.name or part.artifact_id} ({_kind(part)})"


def goes_whole(part: Part) -> bool:
    """Whether it is sent as an image or a PDF, which cannot be shortened as text can."""
    return _kind(part).startswith("image/") or _kind(part).endswith("pdf")


def weight(part: Part, size: int) -> int:
    """About how many characters of a model's context a file of `size` bytes takes."""
    if _MAY_BE_TEXT.search(_kind(part)):
        return min(size, _LONGEST_TEXT_FILE)
    if size > _LARGEST_FILE or not goes_whole(part):
        return 0
    return max(_CHARACTERS_PER_IMAGE, size // _BYTES_PER_CHARACTER)


async def show(request: ModelRequest, part: Part) -> Attachment | str:
    """Any part of a user's message or of a result. Only a file needs work."""
    if part.type != "file":
        return part.text
    try:
        return await _show_file(request, part)
    except (NotFoundError, StorageError) as error:
        if error.retryable:
            raise
        return f"[{label(part)} is lost or damaged, so it cannot be shown.]"


async def _show_file(request: ModelRequest, part: Part) -> Attachment | str:
    kind, data = _kind(part), await request.read_file(part, _LARGEST_FILE + 1)
    if not data:
        return f"[{label(part)} is empty.]"
    found = type_by_signature(data) or kind
    if found in _SIGNATURES:
        if len(data) > _LARGEST_FILE:
            return f"[{label(part)} is too large to show.]"
        return Attachment(found, base64.b64encode(data).decode())
    if _MAY_BE_TEXT.search(kind):
        return _as_text(part, data)
    return f"[{label(part)} is of a type that cannot be shown.]"


def _as_text(part: Part, data: bytes) -> str:
    header = email.message.Message()
    header["content-type"] = part.media_type or ""
    has_mark = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    charset = "utf-16" if has_mark else header.get_content_charset("utf-8")
    try:
        text = data[:_LONGEST_TEXT_FILE].decode(charset, errors="replace").removeprefix("\ufeff")
    except (LookupError, ValueError):
        return f"[{label(part)} cannot be shown, because its charset {charset!r} is unknown.]"
    if "\0" in text:
        why = f"it holds NUL bytes, so it is not text in {charset}. If it is text, save it as UTF-8"
        return f"[{label(part)} cannot be shown, because {why}.]"
    notes = ""
    if len(data) > _LONGEST_TEXT_FILE:
        text, notes = text[:-1], f", cut off after {_LONGEST_TEXT_FILE} bytes"
    if "\ufffd" in text:
        notes += (
            f". It is not valid {charset}, so each \ufffd stands for a letter that could not be"
            " read. Tell the user to save it as UTF-8, or to name its charset"
        )
    return f"[{label(part)}{notes}:]\n{text}"


def _kind(part: Part) -> str:
    return (part.media_type or "").partition(";")[0].strip().lower()
