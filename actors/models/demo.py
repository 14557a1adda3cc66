"""An offline stand-in for a model: a few rules that pick a tool by its name."""

import re
from typing import Any

import trio

from cellkeep.actors.models.conversation import result_text
from cellkeep.actors.models.model import ModelRequest, Reply, ToolSpec
from cellkeep.store_sqlite.values.records import Message

_DISCLAIMER = "I am a rule-based demo, not a language model."
_SECONDS_PER_WORD = 0.02
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?")
_QUOTED = re.compile(r'["“]([^"”]+)["”]')
_FILLER_TEXT = """a an and are at can do for from how i in is it its me my of on or please say
that the this to what whats when where which with you"""
_FILLER = frozenset(_FILLER_TEXT.split())


class DemoModel:
    async def generate(self, request: ModelRequest, reply: Reply) -> None:
        await reply.usage()
        asked = max((i for i, m in enumerate(request.messages) if m.role == "user"), default=0)
        question = request.messages[asked].text if request.messages else ""
        if results := [m for m in request.messages[asked:] if m.role == "tool"]:
            await _say(reply, " ".join([*map(_report, results), f"({_DISCLAIMER})"]))
            return
        clauses = re.split(r";|\n|\bthen\b|\band also\b", question)
        calls = [call for clause in clauses if (call := _choose(request.tools, clause))]
        for name, arguments in calls:
            await reply.tool_call(name, arguments)
        if not calls:
            names = ", ".join(tool.name for tool in request.tools)
            offer = f" Name one of my tools and I will call it: {names}." if names else ""
            await _say(reply, f"You said: {question.strip()}\n\n{_DISCLAIMER}{offer}")


async def _say(reply: Reply, text: str) -> None:
    for word in re.findall(r"\S+\s*", text):
        await reply.text(word)
        await trio.sleep(_SECONDS_PER_WORD)


def _report(message: Message) -> str:
    text = result_text(message).replace(f"({_DISCLAIMER})", "").strip()
    return f"{message.name}: {text[:400].rstrip('.')}."


def _words(text: str) -> set[str]:
    words = set(re.findall(r"[^\W\d_]+", text.lower())) - _FILLER
    return {word.removesuffix("s") for word in words if len(word) > 1}


def _choose(tools: tuple[ToolSpec, ...], clause: str) -> tuple[str, dict[str, Any]] | None:
    said = _words(clause)

    def score(tool: ToolSpec) -> tuple[int, int, int]:
        named = said & _words(tool.name)
        earliest = -min((clause.lower().find(word) for word in named), default=0)
        return len(named), earliest, len(said & _words(tool.description))

    best = max(tools, key=score, default=None)
    return (best.name, _fill(best, clause)) if best and any(score(best)) else None


def _fill(tool: ToolSpec, clause: str) -> dict[str, Any]:
    """Numbers go to numeric and id parameters in order; text gets a quotation, or the rest."""
    quoted = _QUOTED.findall(clause)
    numbers = _NUMBER.findall(_QUOTED.sub("", clause))
    required = tool.parameters.get("required", ())
    arguments: dict[str, Any] = {}
    for name, schema in tool.parameters.get("properties", {}).items():
        kind = schema.get("type")
        if kind in ("integer", "number") and numbers:
            number = numbers.pop(0)
            arguments[name] = float(number) if "." in number else int(number)
        elif kind == "string" and name.endswith("id") and numbers:
            arguments[name] = numbers.pop(0)
        elif name == "input":
            arguments[name] = clause.strip()
        elif kind == "string" and quoted:
            arguments[name] = quoted.pop(0)
        elif kind == "string" and name in required:
            arguments[name] = _subject(tool, clause)
    return arguments


def _subject(tool: ToolSpec, clause: str) -> str:
    known = _words(tool.name)
    after = re.search(r"\b(?:in|for|about|to|of|on)\s+(?!\d)(.+)", clause)
    rest = " ".join(word for word in clause.split() if not _words(word) & known)
    return (after[1] if after else rest).strip(" ?!.")
