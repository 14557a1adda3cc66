"""Users can name every type that they receive, and their process stays as they had it."""

import importlib
import inspect
import subprocess
import sys
import typing

import attrs

from cellkeep.actors.api.operations import OPERATIONS
from cellkeep.store_sqlite.values import events

MODULES = [
    "cellkeep",
    *(f"cellkeep.{name}" for name in ("aio", "events", "locks", "results", "testing")),
]
PROGRAM = """
import gc, logging, os, resource, signal, sys, tempfile, warnings
import trio

def settings():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return (
        sys.getswitchinterval(), gc.get_threshold(), gc.get_freeze_count(), dict(os.environ),
        resource.getrlimit(resource.RLIMIT_NOFILE), sys.excepthook, list(warnings.filters),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        [each for logger in loggers for each in getattr(logger, "filters", ())], logging.root.handlers[:],
    )

before = settings()
import cellkeep
assert settings() == before

async def work(ctx, input):
    return await ctx.step("look", lambda: settings() == before)

with tempfile.TemporaryDirectory() as data:
    with cellkeep.open_runtime_blocking(data, [cellkeep.Agent("a", run=work)]) as runtime:
        assert runtime.session("s").execute("go").result().output is True
assert settings() == before
"""


def note_types_in(hint, found):
    for inner in hint if isinstance(hint, list) else typing.get_args(hint):
        note_types_in(inner, found)
    if isinstance(hint, type) and hint.__module__.startswith("cellkeep") and hint not in found:
        found.add(hint)
        fields = typing.get_type_hints(hint) if attrs.has(hint) else {}
        note_types_in([kind for name, kind in fields.items() if name[0] != "_"], found)
        for name, member in inspect.getmembers(hint):
            if name[0] != "_" and inspect.isfunction(function := getattr(member, "fget", member)):
                note_types_in(typing.get_type_hints(function).get("return"), found)


def test_every_type_that_a_user_receives_can_be_imported():
    modules = map(importlib.import_module, MODULES)
    public, found = [getattr(each, name) for each in modules for name in each.__all__], set()
    results = [row.result_type for name, row in OPERATIONS.items() if name[0] != "_"]
    kinds = [
        each
        for each in vars(events).values()
        if isinstance(each, type) and issubclass(each, events.Event)
    ]
    note_types_in([*results, *kinds, *filter(inspect.isclass, public)], found)
    assert len(found) > 100
    assert [kind for kind in found if kind not in public] == [], "Export from cellkeep.results"


def test_the_user_s_process_stays_as_it_was():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
