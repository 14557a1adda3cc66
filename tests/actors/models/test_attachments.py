"""Files as browsers and people really send them."""

import base64

import pytest

from cellkeep import InvalidRequestError
from tests.actors.models.support import chat_with, file, with_files
from tests.fakes.common import JPEG, PDF, png
from tests.support.helpers import finish

TABLE = "name;city\r\nZoë;Köln – Süd\r\n"  # noqa: RUF001


async def shown(part, dialect="anthropic"):
    async with chat_with(dialect=dialect) as (session, provider):
        assert (await finish(session, with_files(part))).text == "ok"
    assert provider.refusals == []
    (sent,) = provider.requests
    return (sent.get("messages") or sent["input"])[-1]["content"][1]


@pytest.mark.parametrize(
    ("encoding", "media_type"),
    [
        ("utf-8", "text/csv"),
        ("utf-8-sig", "application/vnd.ms-excel"),
        ("utf-16", "application/vnd.ms-excel"),
        ("utf-8", "application/octet-stream"),
        ("utf-8", "Application/CSV"),
        ("cp1252", "text/csv; charset=windows-1252"),
        ("cp1252", 'text/csv;Charset="Windows-1252"'),
        ("utf-16-le", "text/plain; charset=utf-16le"),
    ],
)
async def test_text_is_shown_letter_for_letter(encoding, media_type):
    text = (await shown(file(TABLE.encode(encoding), media_type, "a.csv")))["text"]
    assert text == f"[The file a.csv ({media_type.partition(';')[0].lower()}):]\n{TABLE}"


@pytest.mark.parametrize(
    "part",
    [
        {"data": "data:text/csv;charset=windows-1252;base64,Wm/rLDE=", "media_type": "text/csv"},
        {"data": "data:text/csv,Zo%C3%AB,1"},
    ],
)
async def test_data_urls(part):
    assert (await shown(part))["text"].endswith("\nZoë,1")


@pytest.mark.parametrize(
    ("content", "media_type", "note"),
    [
        (b"\xd0\xcf\x11\xe0\0\0", "application/vnd.ms-excel", "cannot be shown"),
        (b"PK", "application/zip", "cannot be shown"),
        (b"\0\0\0\x18ftypheic", "image/heic", "cannot be shown"),
        (b"", "image/png", "is empty"),
        ("aé".encode() * 150_000, "text/plain", "cut off after 200000 characters:]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_shown_gets_a_note_that_says_why(content, media_type, note):
    assert note in (await shown(file(content, media_type)))["text"]


@pytest.mark.parametrize("is_uploaded", [False, True])
@pytest.mark.parametrize(
    ("content", "media_type", "complaint"),
    [
        (TABLE.encode("cp1252"), "text/csv", "not valid utf-8"),
        (TABLE.encode("cp1252"), "application/vnd.ms-excel", "not valid utf-8"),
        ("a;b".encode("utf-16-le"), "text/csv", "not valid utf-8"),
        (TABLE.encode("utf-32"), "text/csv", "not valid utf-8"),
        (b"abc", "text/csv; charset=klingon", "unknown charset 'klingon'"),
        (b"abc", "text/csv; charset=base64", "unknown charset 'base64'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_sender_is_told_why_a_text_cannot_be_read(
    content, media_type, complaint, is_uploaded
):
    async with chat_with(dialect="anthropic") as (session, provider):
        part = file(content, media_type, "a.csv")
        if is_uploaded:
            artifact = await session.add_artifact(content, media_type=media_type, name="a.csv")
            part = {"type": "file", "artifact_id": artifact.id}
        with pytest.raises(InvalidRequestError, match=f"'a.csv' .*{complaint}.*Save it as UTF-8"):
            await session.execute(with_files(part))
        assert (provider.requests, (await session.snapshot()).messages) == ([], ())


@pytest.mark.parametrize(
    ("content", "given", "sent"),
    [
        (JPEG, "image/jpg", "image/jpeg"),
        (JPEG, "image/png", "image/jpeg"),
        (png(), "image/x-png", "image/png"),
        (png(), "application/octet-stream", "image/png"),
        (PDF, "application/x-pdf", "application/pdf"),
    ],
)
async def test_an_image_s_bytes_say_what_it_is(content, given, sent):
    block = await shown(file(content, given))
    assert block == {
        "type": "document" if content is PDF else "image",
        "source": {
            "type": "base64",
            "media_type": sent,
            "data": base64.b64encode(content).decode(),
        },
    }


async def test_the_forms_of_openai_s_two_protocols():
    image, pdf = file(png(), "image/png"), file(PDF, "application/pdf", "a.pdf")
    image_url, pdf_url = (f"data:{f['media_type']};base64,{f['data']}" for f in (image, pdf))
    named = {"filename": "a.pdf", "file_data": pdf_url}
    assert [await shown(part, "openai-chat") for part in (image, pdf)] == [
        {"type": "image_url", "image_url": {"url": image_url}},
        {"type": "file", "file": named},
    ]
    assert [await shown(part, "openai-responses") for part in (image, pdf)] == [
        {"type": "input_image", "image_url": image_url, "detail": "auto"},
        {"type": "input_file", **named},
    ]
