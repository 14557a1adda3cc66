"""A graph as the user gave it, and how a turn's text and result fit its state."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import pydantic_core
from langchain_core.messages import ToolMessage
from langgraph.channels import LastValue
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import Checkpoint
from langgraph.graph import StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Send

from cellkeep.actors.frameworks.framework_run import CrashPolicy, Made, unstorable
from cellkeep.actors.frameworks.json_values import as_json
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, RunFailedError

MESSAGES = "messages"


@attrs.define
class Settings:
    graph: Pregel[Any, Any, Any, Any]
    context: Made
    input: Callable[[str], Any] | None
    output: Callable[[Any], Any] | None
    policy: CrashPolicy
    users_answer_interrupts: bool
    # A run sets it when it meets middleware that has no async form.
    needs_a_thread: bool = False

    def __attrs_post_init__(self) -> None:
        given: object = self.graph
        if isinstance(given, StateGraph):
            raise InvalidRequestError(
                "from_langgraph takes a compiled graph. Pass graph.compile()."
            )
        if not isinstance(given, Pregel):
            raise InvalidRequestError(
                "from_langgraph takes a compiled graph or an entrypoint, not a"
                f" {type(given).__module__.partition('.')[0]} {type(given).__name__}."
            )
        for name, function in (("input", self.input), ("output", self.output)):
            if not (function is None or callable(function)):
                raise InvalidRequestError(f"{name} takes a function, not {function!r:.80}.")

    @property
    def has_messages(self) -> bool:
        return MESSAGES in self.graph.channels

    @property
    def takes_messages(self) -> bool:
        return MESSAGES in (self._input_keys or ())

    @property
    def replaces_messages(self) -> bool:
        """With no reducer, the input must hold the whole conversation."""
        return isinstance(self.graph.channels.get(MESSAGES), LastValue)

    @property
    def _input_keys(self) -> list[str] | None:
        if not isinstance(graph := self.graph, CompiledStateGraph):
            return None
        return list(graph.builder.schemas[graph.builder.input_schema])

    @functools.cached_property
    def delta_channels(self) -> list[str]:
        channels = self.graph.channels.items()
        return [name for name, channel in channels if isinstance(channel, DeltaChannel)]

    def runs_code_next(self, checkpoint: Checkpoint) -> bool:
        """Whether a node other than a `ToolNode` follows this checkpoint of the graph."""
        graph, updated = self.graph, checkpoint.get("updated_channels")
        if updated is None:
            return True
        names = {node for channel in updated for node in graph.trigger_to_nodes.get(channel, ())}
        for value in (checkpoint["channel_values"].get(channel) for channel in updated):
            if isinstance(value, list) and value and isinstance(value[0], Send):
                names.update(send.node for send in value)
        return not all(
            isinstance(graph.nodes[name].bound, ToolNode) for name in names & graph.nodes.keys()
        )

    def input_from(self, text: str) -> Any:
        """For a graph that takes no messages."""
        if (keys := self._input_keys) is None:
            return text
        try:
            given = codec.parse(text, "")
        except InvalidRequestError:
            given = None
        if isinstance(given, dict) and given and given.keys() <= set(keys):
            return given
        if len(keys) == 1:
            return {keys[0]: text}
        raise RunFailedError(
            f"The graph's state has no messages, so the input must be a JSON object with some of"
            f" {', '.join(keys)}. Or pass from_langgraph an input=, as in"
            f" input=lambda text: {{{keys[0]!r}: text}}.",
            cause="invalid_input",
        )

    def conversation_in(self, state: Any) -> list[Any] | None:
        """The state's messages, unless it keeps something else under that name."""
        found = state.get(MESSAGES) if self.has_messages and isinstance(state, dict) else None
        is_chat = isinstance(found, list) and not any(isinstance(each, str) for each in found)
        return found if is_chat else None

    def output_from(self, state: Any) -> Any:
        if self.output is not None:
            state = self.output(state)
        elif (conversation := self.conversation_in(state)) is not None:
            last = conversation[-1] if conversation else None
            # A tool with `return_direct` has the last word.
            direct = last.content if isinstance(last, ToolMessage) else None
            state = state.get("structured_response", direct)
        try:
            return as_json(state)
        except pydantic_core.PydanticSerializationError as error:
            advice = "Pass from_langgraph an output= that picks the part which JSON can hold."
            raise unstorable("The graph's output", error, advice) from error
