"""`help()` and `inspect.signature` show the real arguments of everything public."""

import inspect
import pydoc

import pytest

import cellkeep
from cellkeep import aio, frameworks, locks, testing

# These take any arguments by design: a step's, a tool's, or a script's.
TAKE_ANYTHING = {
    "RunContext.call",
    "RunContext.step",
    "CellContext.send",
    "CellContext.sql",
    "run",
    "call",
}


def public_functions():
    for module in (cellkeep, aio, frameworks, locks, testing):
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.isclass(value):
                yield name, value
            elif not issubclass(value, Exception):
                members = inspect.getmembers(value, callable)
                yield from ((f"{name}.{key}", each) for key, each in members if key[0] != "_")


def test_every_public_function_has_named_parameters_and_a_docstring():
    for name, function in public_functions():
        kinds = {each.kind for each in inspect.signature(function).parameters.values()}
        hides = kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
        assert bool(hides) == (name in TAKE_ANYTHING), name
        assert inspect.getdoc(function), name


@pytest.mark.parametrize(
    ("handle", "turn", "is_async"),
    [
        (cellkeep.Session, cellkeep.Turn, True),
        (cellkeep.BlockingSession, cellkeep.BlockingTurn, False),
    ],
)
def test_an_operation_is_an_ordinary_method(handle, turn, is_async):
    signature = inspect.signature(handle.execute)
    assert list(signature.parameters)[:3] == ["self", "input", "agent"]
    assert signature.return_annotation is turn
    assert inspect.iscoroutinefunction(handle.execute) == is_async
    assert "interrupt(self, turn_id: str | None = None, *," in pydoc.plain(pydoc.render_doc(handle))


def test_asyncio_serve_takes_what_trio_serve_does():
    ours, theirs = (inspect.signature(each).parameters for each in (aio.serve, cellkeep.serve))
    public = [name for name in theirs if name not in ("_routes", "task_status")]
    assert [(n, p.default) for n, p in ours.items()] == [(n, theirs[n].default) for n in public]
