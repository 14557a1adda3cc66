"""What an attached file is: an image or a PDF by its first bytes, or text in a known encoding."""

import codecs
import email.message
import io
import re
from typing import BinaryIO

LONGEST_TEXT = 200_000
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
_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8",
}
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
    start = file.read(8192)
    file.seek(0)
    header = email.message.Message()
    header["content-type"] = media_type or ""
    marked = (name for mark, name in _MARKS.items() if start.startswith(mark))
    charset = next(marked, None) or header.get_content_charset()
    is_binary = bare(media_type) in _TEXT_OR_NOT and charset is None and b"\0" in start
    if is_binary or by_signature(start) or not may_be_text(media_type):
        return None
    charset = charset or "utf-8"
    try:
        with io.TextIOWrapper(file, charset, newline="") as decoded:
            text = decoded.read(LONGEST_TEXT + 1)
    except LookupError:
        raise UnreadableTextError(f"has the unknown charset {charset!r}. {_WHAT_TO_DO}") from None
    except ValueError:
        raise UnreadableTextError(f"is not valid {charset}. {_WHAT_TO_DO}") from None
    if "\0" in text:
        raise UnreadableTextError(f"holds NUL bytes, so it is not {charset} text. {_WHAT_TO_DO}")
    return text.removeprefix("\ufeff")
