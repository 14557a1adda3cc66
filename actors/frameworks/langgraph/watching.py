"""Following a graph's models and nodes, to mirror what they say.

A model's text is shown as it comes. It becomes a message when its node writes that to `messages`,
in the commit that stores the write. If the node does not, the text is taken back. In a graph with
no `messages`, all that a node's models said is kept.
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from uuid import UUID

import attrs
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langchain_core.outputs import LLMResult
from langgraph.constants import TAG_NOSTREAM
from langgraph.types import Overwrite

from cellkeep.actors.frameworks.framework_run import FrameworkRun
from cellkeep.actors.frameworks.json_values import as_json
from cellkeep.actors.frameworks.langgraph import messages
from cellkeep.actors.frameworks.langgraph.calls import CallBook
from cellkeep.actors.frameworks.langgraph.saver import Writes
from cellkeep.actors.frameworks.langgraph.settings import MESSAGES
from cellkeep.actors.frameworks.langgraph.tool_guard import ToolGuard, namespace_of, task_of
from cellkeep.actors.frameworks.link import Link
from cellkeep.actors.frameworks.mirror import Draft, Said
from cellkeep.actors.frameworks.past import origin_of
from cellkeep.actors.frameworks.requests import Request, newest_of
from cellkeep.actors.models.model import ToolSpec
from cellkeep.store_sqlite.values.records import NO_USAGE

_NOT_A_RESULT = ("__error__", "__interrupt__", "__resume__")
# The writes are already on their way, so this only bounds the wait for a task that has none.
# In the journal: a node has finished of which the transcript does not tell.
A_NODE_RAN = "a node ran"
_MIDDLEWARE = (".before_agent", ".before_model", ".after_model", ".after_agent")
_LONGEST_WAIT = 10


@attrs.define(eq=False)
class _Reply:
    draft: Draft
    task: str
    is_shown: bool
    message: Any = None


class WaitForTheBudget(BaseCallbackHandler):
    """LangChain runs it after the plain callbacks. If a budget refuses, it is cancelled."""

    raise_error = ignore_chain = ignore_agent = True

    def __init__(self, link: Link) -> None:
        self._link = link

    async def on_chat_model_start(self, *arguments: Any, **named: Any) -> None:
        await self._link.call(self._link.commit)


class Watching(BaseCallbackHandler):
    run_inline = True

    def __init__(
        self, run: FrameworkRun, guard: ToolGuard, book: CallBook, has_messages: bool
    ) -> None:
        self._post, self._mirror = run.link.post, run.mirror
        self._run, self._guard, self._book = run, guard, book
        self._has_messages = has_messages
        self._replies: dict[UUID, _Reply] = {}
        self._finished: dict[str, list[_Reply]] = {}
        # A node may return messages that the state has already. Those are not new.
        self._seen: dict[object, object] = dict.fromkeys(run.past.said)
        self._inputs: dict[str, Sequence[Any]] = {}
        # The namespace and step of each task that has started, and not yet written.
        self._unwritten: dict[str, tuple[str, int | None]] = {}
        self._written = threading.Condition()
        self._of_middleware: set[str] = set()
        self._has_a_node_run = A_NODE_RAN in run.past.records
        # What subgraphs have said, and where. A crash loses the place, so `None` is any.
        self._said_inside: list[tuple[str | None, str]] = []
        last = [m.text for m in run.past.messages[-1:] if origin_of(m) and not m.tool_calls]
        self.last_reply = last[0] if last else None
        if last and run.port.run.entry == "recover":
            self._said_inside.append((None, last[0]))

    def tap_output_aiter(self, run_id: UUID, output: Any) -> Any:
        """A chat model streams for a handler with these two, as for LangChain's own tracers."""
        return output

    tap_output_iter = tap_output_aiter

    def on_chain_start(
        self, serialized: Any, inputs: Any, *, metadata: dict[str, Any] | None = None, **_: Any
    ) -> None:
        given = (
            inputs.get(MESSAGES) if isinstance(inputs, dict) else getattr(inputs, MESSAGES, None)
        )
        if isinstance(given, list):
            self._inputs.setdefault(task_of(metadata), given[:])
        if metadata and (task := task_of(metadata)):
            graph = namespace_of(metadata).rpartition("|")[0]
            if str(metadata.get("langgraph_node")).endswith(_MIDDLEWARE):
                self._of_middleware.add(task)
            with self._written:
                self._unwritten.setdefault(task, (graph, metadata.get("langgraph_step")))

    def wait_for_writes(self, namespace: str, step: int | None) -> None:
        with self._written:
            place, unwritten = (namespace, step), self._unwritten.values()
            self._written.wait_for(lambda: place not in unwritten, _LONGEST_WAIT)

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **named: Any,
    ) -> None:
        facts, task = metadata or {}, task_of(metadata)
        is_in_a_tool = self._guard.is_inside_a_tool(namespace_of(metadata))
        is_shown = not (is_in_a_tool or TAG_NOSTREAM in (tags or ()))
        draft = Draft(_request_of(serialized, messages[0], facts, named.get("invocation_params")))
        self._replies[run_id] = _Reply(draft, task, is_shown)
        for earlier in self._finished.get(task, ()) if is_shown else ():
            self._post(self._mirror.take_back, earlier.draft)
        self._post(functools.partial(self._mirror.begin, is_shown=is_shown), draft)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        if (reply := self._replies.get(run_id)) and reply.is_shown and hasattr(chunk, "message"):
            if reasoning := messages.reasoning_of(chunk.message):
                self._mirror.write(reply.draft, reasoning, True)
            if text := messages.text_of(chunk.message):
                self._mirror.write(reply.draft, text, False)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if (reply := self._replies.pop(run_id, None)) is not None:
            message = reply.message = response.generations[0][0].message  # type: ignore[union-attr]
            ending = messages.usage_of(message), messages.finish_reason_of(message)
            self._post(self._mirror.end, reply.draft, *ending)
            self._finished.setdefault(reply.task, []).append(reply)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if (reply := self._replies.pop(run_id, None)) is not None:
            self._post(self._mirror.end, reply.draft, NO_USAGE, error)

    def saw(self, values: Mapping[str, Any]) -> None:
        self._seen.update({_identity(item): item for item in _items_of(values.get(MESSAGES))})

    def task_wrote(self, namespace: str, task_id: str, writes: Writes) -> Callable[[], None]:
        with self._written:
            self._unwritten.pop(task_id, None)
            self._written.notify_all()
        replies, given = self._finished.pop(task_id, []), self._inputs.pop(task_id, ())
        is_done = any(channel not in _NOT_A_RESULT for channel, _ in writes)
        actions: list[Callable[[], None]] = [self._mirror.note_progress] if is_done else []
        actions.append(functools.partial(self._mirror.record_all, self._run.deps.note(task_id)))
        written = [item for name, value in writes if name == MESSAGES for item in _items_of(value)]
        is_mirrored = not self._guard.is_inside_a_tool(namespace)
        new = self._new_among(written, given)
        is_told = self._has_messages and (
            task_id in self._of_middleware
            or replies
            or any(isinstance(message, ToolMessage) for _, message in new)
        )
        if is_done and is_mirrored and not (is_told or self._has_a_node_run):
            self._has_a_node_run = True
            actions.append(functools.partial(self._mirror.record, A_NODE_RAN, True))
        for number, message in new:
            if isinstance(message, ToolMessage):
                outcome = self._guard.correct(task_id, message)
                if is_mirrored and (key := self._book.answered(message.tool_call_id)):
                    actions.append(
                        functools.partial(self._mirror.end_call, key, outcome, message.content)
                    )
            elif isinstance(message, AIMessage) and is_mirrored:
                said = self._said(
                    message, message.id or f"{messages.UNNAMED}{task_id}/{number}", replies
                )
                if self._is_passed_up(said, task_id):
                    continue
                if namespace:
                    self._said_inside.append((namespace, said.text))
                self.last_reply = None if said.calls else said.text
                actions.append(functools.partial(self._mirror.say, said))
        for reply in replies:
            said = messages.said_by(reply.message, f"{task_id}/{reply.message.id}", reply.draft)
            if is_done and reply.is_shown and (said.text or said.files) and not self._has_messages:
                actions.append(functools.partial(self._mirror.say, attrs.evolve(said, calls=())))
            else:
                actions.insert(0, functools.partial(self._mirror.take_back, reply.draft))
        return functools.partial(_do_all, actions)

    def _new_among(self, written: list[Any], given: Sequence[Any]) -> list[tuple[int, BaseMessage]]:
        old = set(map(_identity, given)) if written else set()
        new = []
        for number, item in enumerate(written):
            if (identity := _identity(item)) not in self._seen and identity not in old:
                self._seen[identity] = item
                try:
                    new.append((number, convert_to_messages([item])[0]))
                except (ValueError, NotImplementedError):
                    continue  # The graph keeps something else under that name.
        return new

    def _is_passed_up(self, said: Said, task: str) -> bool:
        """A node that runs another agent often returns a copy of that agent's reply."""
        return not (said.draft or said.calls) and any(
            text == said.text and (place is None or task in place)
            for place, text in self._said_inside
        )

    def _said(self, message: AIMessage, key: str, replies: list[_Reply]) -> Said:
        """It takes the reply that the message came from out of `replies`."""
        own = [reply for reply in replies if reply.message.id == message.id]
        # A node may have made a new message of a model's text.
        own = own or [reply for reply in replies if reply.message.content == message.content]
        if own:
            replies.remove(own[-1])
        said = messages.said_by(message, key, own[-1].draft if own else None)
        for call in said.calls:
            self._book.add(key, call)
        return said


def _do_all(actions: list[Callable[[], None]]) -> None:
    for action in actions:
        action()


def _items_of(value: Any) -> list[Any]:
    value = value.value if isinstance(value, Overwrite) else value
    return value if isinstance(value, list) else [] if value is None else [value]


def _identity(item: Any) -> object:
    return (item.get("id") if isinstance(item, dict) else getattr(item, "id", None)) or id(item)


def _request_of(
    serialized: dict[str, Any] | None,
    sent: list[BaseMessage],
    facts: dict[str, Any],
    parameters: dict[str, Any] | None,
) -> Request:
    tools = []
    for offered in (parameters or {}).get("tools") or ():
        spec = offered.get("function", offered) if isinstance(offered, dict) else {}
        if isinstance(spec, dict) and isinstance(name := spec.get("name"), str):
            schema = spec.get("parameters") or spec.get("input_schema") or {}
            tools.append(ToolSpec(name, str(spec.get("description") or ""), as_json(schema, repr)))
    return Request(
        model=str(facts.get("ls_model_name") or (serialized or {}).get("name") or "model"),
        provider=str(facts.get("ls_provider") or "langchain"),
        instructions=messages.text_of(sent[0]) if sent and sent[0].type == "system" else "",
        tools=tools,
        message_count=len(sent),
        newest=newest_of(sent, messages.as_sent),
        size=lambda: sum(len(messages.text_of(each)) for each in sent),
    )
