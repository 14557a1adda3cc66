"""A graph's `interrupt()` as pending calls, and their answers as the value that it resumes with."""

from typing import Any

from langgraph.types import Interrupt

from cellkeep.actors.frameworks.json_values import as_json
from cellkeep.actors.frameworks.langgraph.calls import CallBook
from cellkeep.actors.frameworks.questions import Kind, Questions
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import RunFailedError
from cellkeep.store_sqlite.values.stored import CallEnding

NAME = "interrupt"
UNANSWERED = object()


def answer_to(asked: Interrupt, questions: Questions, book: CallBook, is_for_the_user: bool) -> Any:
    value = as_json(asked.value, fallback=repr)
    match value:
        # The two forms of LangChain's `HumanInTheLoopMiddleware`.
        case {"type": "tool_approval", "name": str(name), "args": dict(args)} if _offers_both(
            asked
        ):
            request = {"name": name, "args": args, "id": value.get("tool_call_id")}
            decisions = _decisions([request], asked.id, questions, book)
            return UNANSWERED if decisions is None else decisions[0]
        case {"action_requests": list(requests), "review_configs": list(configs)} if all(
            {"approve", "reject"} <= set(config.get("allowed_decisions", ())) for config in configs
        ):
            decisions = _decisions(requests, asked.id, questions, book)
            return UNANSWERED if decisions is None else {"decisions": decisions}
    is_yes_or_no = asked.response_schema == {"type": "boolean"}
    kind: Kind = "approval" if is_yes_or_no else "client_tool"
    arguments = value if isinstance(value, dict) else {"value": value}
    is_a_review = arguments.get("type") == "tool_approval" or "action_requests" in arguments
    if not is_yes_or_no and (is_a_review or not is_for_the_user):
        questions.guarded.add(asked.id)
    if (answer := questions.on_its_own(asked.id, kind, NAME, arguments)) is None:
        return UNANSWERED
    if is_yes_or_no:
        return answer.outcome == "ok"
    if answer.outcome != "ok":
        raise RunFailedError(
            f"The graph's question was answered with an error: {answer.result}. Retry the turn to"
            " ask it again.",
            cause="interrupt_error",
        )
    return answer.result


def _offers_both(asked: Interrupt) -> bool:
    schema = codec.to_text(asked.response_schema)
    return '"approve"' in schema and '"reject"' in schema


def _decisions(
    requests: list[dict[str, Any]], interrupt_id: str, questions: Questions, book: CallBook
) -> list[dict[str, Any]] | None:
    """Each request is about one of the last reply's calls, unless a tool's own agent made it."""
    answers: list[CallEnding | None] = []
    taken = set()
    for number, request in enumerate(requests):
        name, arguments = request["name"], request["args"]
        alike = [id for id in book.like(name, arguments) if request.get("id") in (None, id)]
        id = next((id for id in alike if id not in taken), None)
        taken.add(id)
        if (key := book.key_of(id)) is not None:
            answers.append(questions.about_call(key, "approval", name, arguments))
        else:
            answers.append(
                questions.on_its_own(f"{interrupt_id} {number}", "approval", name, arguments)
            )
    if None in answers:
        return None
    return [
        {"type": "approve"}
        if answer.outcome == "ok"
        else {"type": "reject", "message": str(answer.result)}
        for answer in answers
        if answer is not None
    ]
