"""An attached file as a model is shown it: an image or a PDF, text, or a note that says why not."""

import base64
import io

import attrs

from cellkeep.actors.models.model import ModelRequest
from cellkeep.store_sqlite.values import file_types
from cellkeep.store_sqlite.values.errors import NotFoundError, StorageError
from cellkeep.store_sqlite.values.records import Part

_LARGEST_FILE = 20 * 1024 * 1024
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


def label(part: Part) -> str:
    return f"The file {part.name or part.artifact_id} ({_kind(part)})"


def goes_whole(part: Part) -> bool:
    """Whether it is sent as an image or a PDF, which cannot be shortened as text can."""
    return _kind(part).startswith("image/") or _kind(part).endswith("pdf")


def weight(part: Part, size: int) -> int:
    """About how many characters of a model's context a file of `size` bytes takes."""
    if file_types.may_be_text(part.media_type):
        return min(size, file_types.LONGEST_TEXT)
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
    if (found := file_types.by_signature(data) or kind) in file_types.SIGNATURES:
        if len(data) > _LARGEST_FILE:
            return f"[{label(part)} is too large to show.]"
        return Attachment(found, base64.b64encode(data).decode())
    return as_text(part, data) or f"[{label(part)} is of a type that cannot be shown.]"


def as_text(part: Part, data: bytes) -> str | None:
    try:
        text = file_types.read_text(io.BytesIO(data), part.media_type)
    except file_types.UnreadableTextError as error:  # From a tool, since an input is refused.
        return f"[{label(part)} cannot be shown, because it {error}]"
    if text is None:
        return None
    longest = file_types.LONGEST_TEXT
    note = f", cut off after {longest} characters" if len(text) > longest else ""
    return f"[{label(part)}{note}:]\n{text[:longest]}"


def _kind(part: Part) -> str:
    return file_types.bare(part.media_type)
