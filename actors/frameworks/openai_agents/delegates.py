"""Counting the model calls of an agent that runs inside a tool, and holding them to budgets.

Its model is out of our reach. But `as_tool()` hands on the tool context's `run_config`, whose
filter runs before each call, and its `usage`, which has grown by the time of the next.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import agents

from cellkeep.actors.awaiting import resolved
from cellkeep.actors.frameworks.mirror import Draft
from cellkeep.actors.frameworks.openai_agents import items
from cellkeep.actors.frameworks.replayed_run import ReplayedRun
from cellkeep.store_sqlite.values.records import NO_USAGE


class Delegates:
    """For one call of a tool."""

    def __init__(self, run: ReplayedRun, ctx: Any) -> None:
        self._run, self._ctx = run, ctx
        self._config: agents.RunConfig = ctx.run_config or agents.RunConfig()
        self._counted = items.usage_of(ctx.usage)
        self._draft: Draft | None = None

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        """The tool gets a usage of its own, which tools beside it do not add to."""
        ctx, shared, before = self._ctx, self._ctx.usage, self._ctx.usage.requests
        (own := agents.Usage()).add(shared)
        first, config = self._counted, ctx.run_config
        ctx.usage = own
        ctx.run_config = dataclasses.replace(self._config, call_model_input_filter=self._asking)
        try:
            yield
        finally:
            self._settle()
            if (added := self._counted - first) != NO_USAGE:
                shared.add(items.as_sdk_usage(added, own.requests - before))
            ctx.usage, ctx.run_config = shared, config

    async def _asking(self, call: Any) -> Any:
        config, link, mirror = self._config, self._run.link, self._run.mirror
        sent = call.model_data
        if config.call_model_input_filter is not None:
            sent = await resolved(config.call_model_input_filter(call))
        self._settle()
        model = config.model or call.agent.model
        if not isinstance(model, agents.Model):
            model = config.model_provider.get_model(model)
        self._draft = draft = Draft(items.request_of(model, sent.instructions, [], sent.input))
        link.post(lambda: mirror.begin(draft, is_shown=False))
        await link.call(link.commit)
        return sent

    def _settle(self) -> None:
        link, mirror = self._run.link, self._run.mirror
        before, self._counted = self._counted, items.usage_of(self._ctx.usage)
        draft, self._draft = self._draft, None
        if draft is not None:
            link.post(mirror.end, draft, self._counted - before, "stop")
        elif self._counted != before:
            link.post(mirror.spend, self._counted - before)
