"""What an attached file is: an image or a PDF by its first bytes, or text in a known encoding."""

import email.message
import re
from typing import BinaryIO

import webencodings

LONGEST_TEXT = 200_000
_LONGEST_TEXT_BYTES = 4 * (LONGEST_TEXT + 2)
# Providers refuse a file whose bytes are not of the type that it claims, so the bytes decide.
SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
_TEXT = re.compile(r"^text/|(json|jsonl|xml|yaml|toml|csv|sql|script|x-sh|x-tex|rfc822)$")
# Browsers on Windows call a CSV file Excel's, and give no type to one whose ending they don't know.
_TEXT_OR_NOT = ("application/vnd.ms-excel", "application/octet-stream")
_WHAT_TO_DO = "Save it as UTF-8, or name its charset, as in 'text/csv; charset=windows-1252'."


class UnreadableTextError(Exception):
    """Its text follows the file's name, and says what to do."""


def bare(media_type: str | None) -> str:
    return (media_type or "").partition(";")[0].strip().lower()


def by_signature(data: bytes) -> str | None:
    return next((name for name, start in SIGNATURES.items() if re.match(start, data)), None)


def may_be_text(media_type: str | None) -> bool:
    return bare(media_type) in _TEXT_OR_NOT or bool(_TEXT.search(bare(media_type)))


def read_text(file: BinaryIO, media_type: str | None) -> str | None:
    """One character more than a model is shown, or `None` if the file is not text.

    It is decoded as it is marked or declared, or else as UTF-8. A guess would misread some.
    """
    header = email.message.Message()
    header["content-type"] = media_type or ""
    data, charset = file.read(_LONGEST_TEXT_BYTES), header.get_content_charset("utf-8")
    if by_signature(data) or not may_be_text(media_type):
        return None
    try:
        decoder = webencodings.IncrementalDecoder(charset, errors="strict")
        text: str = decoder.decode(data, final=len(data) < _LONGEST_TEXT_BYTES)
        if "\0" in text:
            raise ValueError
    except LookupError:
        raise UnreadableTextError(f"has the unknown charset {charset!r}. {_WHAT_TO_DO}") from None
    except ValueError:
        if bare(media_type) in _TEXT_OR_NOT and b"\0" in data[:8192]:
            return None
        raise UnreadableTextError(f"is not valid {charset}. {_WHAT_TO_DO}") from None
    return text[: LONGEST_TEXT + 1]
