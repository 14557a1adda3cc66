"""The agents that a turn has been handed to, so that `resume` or `retry` goes on with the last."""

from typing import Any

import agents

from cellkeep.actors.frameworks.replayed_run import ReplayedRun

_ROUTE = "route"
_BACK_TO_THE_FIRST = ""


class Route:
    """Its record is a list of names, which exists once a model has been asked, and only grows."""

    def __init__(self, run: ReplayedRun, has_new_input: bool) -> None:
        self._run, records = run, run.past.records
        if (start := f"{run.attempt} route") not in records:
            records[start] = records.get(_ROUTE)
            run.link.post(run.mirror.record, start, records[start])
        self.is_resumed = records[start] is not None and not has_new_input
        self._names: list[str] = list(records[start] or ())
        if self._names and has_new_input:
            self._names.append(_BACK_TO_THE_FIRST)

    def note(self, *handed_to: str) -> None:
        self._names += handed_to
        run, known = self._run, self._run.past.records.get(_ROUTE)
        if known is None or len(self._names) > len(known):
            run.past.records[_ROUTE] = list(self._names)
            run.link.post(run.mirror.record, _ROUTE, list(self._names))

    async def start(self, first: agents.Agent[Any]) -> agents.Agent[Any]:
        """If a deploy has taken a handoff away, the turn goes on with the agent that had it."""
        agent = first
        for name in self._names:
            if name == _BACK_TO_THE_FIRST:
                agent = first
            for each in agent.handoffs:
                if isinstance(each, agents.Agent) and each.name == name:
                    agent = each
                elif isinstance(each, agents.Handoff) and each.agent_name == name:
                    agent = await target_of(each) or agent
        return agent


async def target_of(handoff: agents.Handoff[Any, Any]) -> agents.Agent[Any] | None:
    """Find the agent without calling the handoff, whose `on_handoff` may have an effect.

    The SDK looks agents up by name when it restores a run, and a run with no turns left says
    which one it had come to.
    """
    giver, context = agents.Agent(name="", handoffs=[handoff]), agents.RunContextWrapper(None)
    namesake = agents.Agent(name=handoff.agent_name)
    saved = agents.RunState(context, [], namesake, max_turns=0).to_json()
    try:
        state = await agents.RunState.from_json(giver, saved)
        await agents.Runner.run(giver, state, run_config=agents.RunConfig(tracing_disabled=True))
    except agents.MaxTurnsExceeded as stopped:
        return stopped.run_data.last_agent if stopped.run_data else None
    except agents.UserError:
        pass
    return None
