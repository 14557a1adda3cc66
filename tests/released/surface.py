"""Prints all that a program may depend on.

Run it with a release on the path to record that release:

    PYTHONPATH=CHECKOUT python tests/released/surface.py > tests/released/surface-COMMIT.txt

Each line is "SUBJECT: FACT; FACT". A later release may add facts, and may not lose one. A fact
that begins with "requires" is the reverse: it may be lost, and a known subject may not gain one.
"""

import ast
import importlib
import inspect
import itertools
import re
import typing
from pathlib import Path

import attrs
import click
import msgspec

import cellkeep
from cellkeep._cli.main import cellkeep as command_line
from cellkeep.actors.api.operations import OPERATIONS
from cellkeep.store_sqlite.values import errors, events
from cellkeep.transport.server import metrics
from cellkeep.transport.server.serving import ALL_ROUTES

MODULES = ["cellkeep", "cellkeep.aio", "cellkeep.locks", "cellkeep.testing"]
PACKAGE = Path(cellkeep.__file__).parent
PROTOCOLS = {"__call__", "__add__", "__aiter__", "__anext__", "__iter__"}


def breaks(released, current):
    """The facts that a program written against `released` would trip over."""
    subjects = {line.partition(": ")[0] for line in released}
    lost = [f"lost  {line}" for line in released - current if ": requires " not in line]
    demanded = [
        f"new   {line}"
        for line in current - released
        if ": requires " in line and line.partition(": ")[0] in subjects
    ]
    return sorted(lost + demanded)


def read(path):
    lines = [line.split(": ", 1) for line in path.read_text().splitlines()]
    return {f"{subject}: {fact}" for subject, listed in lines for fact in listed.split("; ")}


def facts():
    return {*python_names(), *operations(), *wire(), *commands(command_line, "cellkeep")}


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, subject = getattr(module, name), f"{module.__name__}.{name}"
            yield from (a_class if inspect.isclass(value) else a_function)(subject, value)
    # Its implementation takes **options, so only the overloads name them.
    yield from a_function("cellkeep.tool", typing.get_overloads(cellkeep.tool)[-1])


def a_class(subject, kind):
    yield f"{subject}: is a class"
    for base in kind.__mro__[1:-1]:
        if base.__module__ == "builtins" or base.__name__ in cellkeep.__all__:
            yield f"{subject}: derives from {base.__name__}"
    if is_built_by_users(kind):
        yield from parameters(f"{subject}()", kind)
    for name in attrs.fields_dict(kind) if attrs.has(kind) else assigned_attributes(kind):
        if not name.startswith("_"):
            yield f"{subject}: has {'the attrs field ' * attrs.has(kind)}{name}"
    for name in dir(kind):
        if (name.startswith("_") and name not in PROTOCOLS) or hasattr(Exception, name):
            continue
        member = inspect.getattr_static(kind, name)
        if inspect.isfunction(member):
            yield from a_function(f"{subject}.{name}", member)
        elif not inspect.ismemberdescriptor(member):
            yield f"{subject}: has {name}"


def is_built_by_users(kind):
    """The others come from the runtime, and their constructors take its private parts."""
    if attrs.has(kind):
        return not any(field.name.startswith("_") for field in attrs.fields(kind))
    return kind.__name__.endswith(("Model", "Error", "Manager", "Guard", "MCPServer"))


def assigned_attributes(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("cellkeep")]
    source = "".join(map(inspect.getsource, own))
    return re.findall(r"^ +self\.(\w+)(?:: [^=\n]+)? = ", source, re.M)


def a_function(subject, function):
    yield f"{subject}: is {'an async' if inspect.iscoroutinefunction(function) else 'a'} function"
    yield from parameters(subject, function)


def parameters(subject, function):
    yield f"{subject}: can be called"
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(listed):
        name, kind, default = parameter.name, parameter.kind, parameter.default
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{subject}: takes any {kind.description} arguments"
            continue
        if name.startswith("_"):
            continue
        if kind is not parameter.KEYWORD_ONLY:
            yield f"{subject}: takes {name} at position {position}"
        if kind is not parameter.POSITIONAL_ONLY:
            yield f"{subject}: takes {name} by name"
        if default is attrs.NOTHING:
            default = attrs.fields_dict(function)[name].default.factory()
        if default is parameter.empty:
            yield f"{subject}: requires {name}"
        elif default is None or isinstance(default, str | int | float | tuple):
            yield f"{subject}: {name} defaults to {default!r}"


def operations():
    for name, row in OPERATIONS.items():
        subject = f"operation {name}"
        yield f"{subject}: needs the scope {row.scope}"
        if row.repeatable:
            yield f"{subject}: may be sent again"
        yield from parameters(subject, getattr(cellkeep.Session(None, "id"), name))
        yield from shape(f"{subject} arguments", row.arguments.type, is_input=True)
        yield from shape(f"{subject} result", row.result_type)


def shape(subject, kind, is_input=False):
    """A type's JSON. Each record is described once, under its class's name."""
    (root,), records = msgspec.json.schema_components([kind])
    for name, schema in {subject: root, **records}.items():
        named = name if name == subject else f"record {name}"
        yield from (
            f"{named}: {fact}" for fact in alternatives(schema) if "properties" not in schema
        )
        for field, inner in schema.get("properties", {}).items():
            yield from (f"{named}: {field} {fact}" for fact in alternatives(inner))
        if is_input:
            yield from (f"{named}: requires {field}" for field in schema.get("required", ()))


def alternatives(schema):
    if "anyOf" in schema:
        return [fact for option in schema["anyOf"] for fact in alternatives(option)]
    if "enum" in schema:
        values = [f"may be {value!r}" for value in schema["enum"]]
        return values + ["may be string"] * (len(values) == 1)  # A tag, as on an event.
    if isinstance(schema.get("items"), dict):
        return [f"[] {fact}" for fact in alternatives(schema["items"])]
    return [f"may be {schema.get('$ref', schema.get('type', 'any')).rpartition('/')[2]}"]


def wire():
    for route in ALL_ROUTES:
        yield from (f"route {route.path}: answers {method}" for method in route.methods)
    for kind in vars(events).values():
        is_event = inspect.isclass(kind) and issubclass(kind, events.Event)
        if is_event and isinstance(name := attrs.fields(kind).type.default, str):
            yield from shape(f"event {name}", kind)
    for name, kind in vars(errors).items():
        if inspect.isclass(kind) and issubclass(kind, errors.CellkeepError) and name[0] != "_":
            yield f"error {name}: has the code {kind.code} and the status {kind.http_status}"
            yield f"error {name}: is {'' if kind.retryable else 'not '}retryable"
    yield from (f"cause {cause}: is raised" for cause in causes())
    yield from (f"metric {name}: is counted" for name in metrics._COUNTERS)
    client = (PACKAGE / "transport/static/cellkeep.js").read_text()
    for name in re.findall(r"^export (?:async )?\w+ (\w+)", client, re.M):
        yield f"cellkeep.js: exports {name}"
    types = (PACKAGE / "transport/static/cellkeep.d.ts").read_text()
    for name, body in re.findall(r"^export (?:interface|class) (\w+)(.*?)^}", types, re.M | re.S):
        for member in re.findall(r"^  (?:readonly )?(\w+)[?:(<]", body, re.M):
            yield f"cellkeep.d.ts {name}: has {member}"


def causes():
    """The texts that the source passes or assigns as a `cause`."""
    for layer in ("actors", "store_sqlite", "transport"):
        for path in (PACKAGE / layer).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if (isinstance(node, ast.keyword) and node.arg == "cause") or (
                    isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "cause"
                ):
                    yield from texts_in(node.value)


def texts_in(node):
    if isinstance(node, ast.IfExp):
        return texts_in(node.body) + texts_in(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) and node.value else []


def commands(command, subject):
    yield f"command {subject}: exists"
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    for parameter in command.params:
        is_argument = parameter in arguments
        for name in [f"argument {arguments.index(parameter)}"] if is_argument else parameter.opts:
            value = "" if is_argument else " alone" if parameter.is_flag else " with a value"
            yield f"command {subject}: takes {name}{value}"
            if parameter.required:
                yield f"command {subject}: requires {name}"
            if parameter.envvar:
                yield f"command {subject}: reads {name} from {parameter.envvar}"
            if isinstance(parameter.default, str | int | float):
                yield f"command {subject}: {name} defaults to {parameter.default!r}"
        for name in parameter.secondary_opts:
            yield f"command {subject}: takes {name} alone"
    if isinstance(command, click.Group):
        for name in command.list_commands(context := click.Context(command)):
            yield from commands(command.get_command(context, name), f"{subject} {name}")


if __name__ == "__main__":
    split = sorted(line.split(": ", 1) for line in facts())
    for subject, pairs in itertools.groupby(split, lambda pair: pair[0]):
        print(f"{subject}: {'; '.join(fact for _, fact in pairs)}")
