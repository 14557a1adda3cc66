"""Running a graph until it ends or pauses, on the asyncio loop or in a thread."""

import asyncio
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackHandler, CallbackManager
from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel

from cellkeep.actors.frameworks.framework_run import FrameworkRun
from cellkeep.actors.frameworks.json_values import as_json


def is_for_lack_of_async(error: NotImplementedError) -> bool:
    """A compiled graph does not show its middleware, so this error is the only way to know."""
    return str(error).startswith("Asynchronous implementation of awrap_")


class GraphStream:
    """The callbacks take the text. Only nodes get them, or LangGraph would stream nodes too."""

    def __init__(
        self,
        run: FrameworkRun,
        graph: Pregel[Any, Any, Any, Any],
        config: RunnableConfig,
        callbacks: list[BaseCallbackHandler],
        context: Any,
    ) -> None:
        self.state: Any = None
        self.has_paused = False
        self._run, self._graph, self._config, self._callbacks = run, graph, config, callbacks
        self._options: dict[str, Any] = {
            "context": context,
            "stream_mode": ["custom", "updates", "values"],
            "subgraphs": True,
            "durability": "sync",
        }

    async def on_the_loop(self, given: Any) -> None:
        config = self._config | {"callbacks": AsyncCallbackManager([], self._callbacks)}
        async for part in self._graph.astream(given, config, **self._options):
            self._take(*part)

    async def in_a_thread(self, given: Any) -> None:
        """A thread cannot be cancelled. It ends when it next saves or starts a tool."""

        def stream() -> None:
            config = self._config | {"callbacks": CallbackManager([], self._callbacks)}
            for part in self._graph.stream(given, config, **self._options):
                self._take(*part)

        await asyncio.to_thread(stream)

    def _take(self, namespace: Any, mode: Any, data: Any) -> None:
        if mode == "custom":
            self._run.link.post(self._run.mirror.emit, "custom", as_json(data, fallback=repr))
        elif mode == "values" and not namespace:
            self.state = data
        elif mode == "updates" and not namespace:
            self.has_paused = self.has_paused or "__interrupt__" in data
