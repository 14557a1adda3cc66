"""What the providers' clients share."""

import base64
import datetime
import email.utils
import math
from collections.abc import Mapping

import attrs

from cellkeep.actors.models.model import ModelRequest
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import ModelError
from cellkeep.store_sqlite.records import Message, Part

# Several providers refuse a history that ends with their own words, as a resumed turn's does.
GO_ON = "Continue from where you stopped."


_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_LARGEST_FILE = 20 * 1024 * 1024
_LONGEST_TEXT_FILE = 200_000


@attrs.frozen
class Attachment:
    media_type: str
    base64: str

    @property
    def is_image(self) -> bool:
        return self.media_type in _IMAGES


async def show_file(request: ModelRequest, part: Part) -> Attachment | str:
    """An image or a PDF as it is, a text file as text, and anything else as a note."""
    kind = (part.media_type or "").partition(";")[0].strip().lower()
    label = f"The file {part.name or part.artifact_id} ({kind})"
    if kind in (*_IMAGES, "application/pdf"):
        data = await request.read_file(part, _LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            return f"[{label} is too large to show.]"
        return Attachment(kind, base64.b64encode(data).decode())
    if not (kind.startswith("text/") or kind.endswith(("json", "xml", "yaml"))):
        return f"[{label} is of a type that cannot be shown.]"
    data = await request.read_file(part, _LONGEST_TEXT_FILE)
    cut = f", cut off after {len(data)} bytes" if len(data) == _LONGEST_TEXT_FILE else ""
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return f"[{label}{cut}:]\n{data.decode(encoding, errors='replace')}"


def result_text(message: Message) -> str:
    text = message.result if isinstance(message.result, str) else codec.to_text(message.result)
    return (text or "(no output)") if message.outcome == "ok" else f"[{message.outcome}] {text}"


def refusal(status: int, detail: str, headers: Mapping[str, str], key: str | None) -> ModelError:
    passing = status in (408, 409, 429) or status >= 500
    hint = " Check the API key." if status in (401, 403) else ""
    return ModelError(
        f"The model's server answered {status}: {without_key(detail, key)}{hint}",
        cause="rate_limited" if status == 429 else "http_error",
        retryable=passing and "insufficient_quota" not in detail,
        retry_after=_retry_after(headers.get("retry-after", "")),
    )


def without_key(text: str, key: str | None) -> str:
    """Servers like to quote the key that they refuse."""
    return " ".join((text.replace(key, "[key]") if key else text).split())[:500]


def silence(seconds: float) -> ModelError:
    return ModelError(f"The model sent nothing for {seconds:g} s.", cause="silent", retryable=True)


def cut_short() -> ModelError:
    message = "The model's stream ended before the reply was finished."
    return ModelError(message, cause="cut_short", retryable=True)


def _retry_after(header: str) -> float | None:
    try:
        return seconds if math.isfinite(seconds := float(header)) else None
    except ValueError:
        pass
    try:
        when = email.utils.parsedate_to_datetime(header)
        return (when - datetime.datetime.now(datetime.UTC)).total_seconds()
    except (TypeError, ValueError):
        return None
