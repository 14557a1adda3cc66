"""No module imports itself by way of others. `lint-imports` checks the order of the layers."""

import ast
import graphlib

import pytest

from tests.support.helpers import ROOT


def imports_of(source, modules):
    """This finds those under `TYPE_CHECKING` and inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Use absolute imports."
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                found.add(inner if inner in modules else node.module)
    return found & set(modules)


def graph_of(sources):
    return {name: imports_of(source, sources) for name, source in sources.items()}


@pytest.fixture
def sources():
    found = {}
    for top in ("cellkeep", "actors", "store_sqlite", "transport"):
        for path in (ROOT / top).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            name = ".".join(("cellkeep", *parts[top == "cellkeep" :]))
            found[name.removesuffix(".__init__")] = path.read_text()
    return found


def test_there_is_no_import_cycle(sources):
    order = list(graphlib.TopologicalSorter(graph_of(sources)).static_order())
    assert order.index("cellkeep.actors.runtime.session.actor") < order.index("cellkeep")


@pytest.mark.parametrize("hiding_place", ["if TYPE_CHECKING:", "def later():"])
def test_a_hidden_cycle_is_found(sources, hiding_place):
    hidden = f"{hiding_place}\n    from cellkeep.actors.runtime.node.host import Host\n"
    sources["cellkeep.actors.runtime.session.actor"] += hidden
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph_of(sources)).prepare()
