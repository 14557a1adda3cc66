"""The manual's links lead somewhere, and its reference is whole and up to date."""

import inspect
import json
import re
import sys

import attrs
import pytest

from cellkeep import Limits, open_runtime
from cellkeep.actors.api.operations import OPERATIONS
from cellkeep.store_sqlite.values import codec
from cellkeep.transport.server import app
from tests.manual import reference
from tests.manual.pages import PAGES
from tests.support.helpers import finish, scripted


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="each Python prints types in its own way")
def test_the_generated_pages_are_up_to_date():
    stale = [path.name for path, text in reference.pages().items() if path.read_text() != text]
    assert stale == [], "Run `python -m tests.manual.reference`."


def test_everything_public_has_a_docstring():
    things = {name: thing for _, name, thing in reference.public()} | OPERATIONS
    for name, cls in list(things.items()):
        if inspect.isclass(cls):
            things |= {f"{name}.{key}": each for key, each in reference.members(cls).items()}
    assert [name for name, thing in things.items() if not reference.docstring(thing)] == []


def test_every_limit_is_in_the_manual():
    text = (reference.FOLDER / "limits.md").read_text()
    assert [name for name in attrs.fields_dict(Limits) if f"`{name}`" not in text] == []


def test_the_openapi_document_is_valid_and_has_every_public_route():
    validator = pytest.importorskip("openapi_spec_validator", reason="needs its validator")
    validator.validate(document := json.loads((reference.FOLDER / "openapi.json").read_text()))
    served = {route.path for route in app.ALL_ROUTES}
    served = {path for path in served if re.match("/(v1|healthz|metrics)", path)}
    served -= {"/v1/sends", "/v1/sessions/{id}/{operation}"}
    assert set(document["paths"]) == served | {f"/v1/sessions/{{id}}/{name}" for name in OPERATIONS}


async def test_real_events_fit_the_openapi_document(tmp_path):
    jsonschema = pytest.importorskip("jsonschema", reason="needs jsonschema")
    components = json.loads((reference.FOLDER / "openapi.json").read_text())["components"]
    schema = {"$ref": "#/components/schemas/EventPage", "components": components}
    async with open_runtime(tmp_path, [scripted("Hello.")]) as runtime:
        await finish(session := runtime.session("s"), "Hi")
        await session.add_fact("sky", "blue", author="test")
        page = codec.copy(await session.read_events(0))
    assert len({event["type"] for event in page["events"]}) > 3
    jsonschema.validate(page, schema)
    del page["events"][0]["turn_id"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(page, schema)
