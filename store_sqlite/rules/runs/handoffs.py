"""Which agent has a session, after agents have handed it to one another.

The head lists the handoffs that led to its agent. Whoever names an agent that gave the session
away is taken to mean the one that has it now.
"""

import msgspec
from msgspec.structs import replace

from cellkeep.store_sqlite.rules.runs import run_table
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.stored import NO_HANDOFFS, StoredRun

_MOST = 100


class Handoff(msgspec.Struct, frozen=True, array_like=True):
    # It belongs to every transcript that has at least this many messages.
    position: int
    giver: str
    taker: str


def listed(tx: Transaction) -> list[Handoff]:
    text = tx.head.handoffs
    return [] if text == NO_HANDOFFS else codec.unpack(text, list[Handoff])


def givers(tx: Transaction, agent: str) -> tuple[str, ...]:
    """The agents through which the session has come to `agent`, if it has."""
    return _on_the_way(listed(tx)) if agent == tx.head.agent else ()


def follow(tx: Transaction, agent: str) -> str:
    has_given = any(each.giver == agent for each in listed(tx))
    return tx.head.agent or agent if has_given else agent


def give(tx: Transaction, run: StoredRun, taker: str) -> None:
    """With the result of the call that asks for it. The run then ends its step, and goes on."""
    run_table.save(tx, replace(run, hands_to=taker))
    if run.agent == tx.head.agent:  # An alarm's turn does not change whom the user is talking to.
        earlier = listed(tx)
        if len(earlier) >= _MOST:
            del earlier[_MOST // 2]
        store(tx, [*earlier, Handoff(tx.head.message_count, run.agent, taker)], taker)


def as_of(tx: Transaction, message_count: int) -> tuple[list[Handoff], str | None]:
    """The handoffs and the agent of a transcript that is cut to this length."""
    handoffs = listed(tx)
    kept = [each for each in handoffs if each.position <= message_count]
    undone = handoffs[len(kept) :]
    return kept, undone[0].giver if undone else tx.head.agent


def store(tx: Transaction, handoffs: list[Handoff], agent: str | None) -> None:
    tx.head.handoffs, tx.head.agent = codec.to_text(handoffs), agent


def _on_the_way(handoffs: list[Handoff]) -> tuple[str, ...]:
    names: tuple[str, ...] = ()
    for each in handoffs:
        names = after(names, each.giver, each.taker)
    return names


def after(givers: tuple[str, ...], giver: str, taker: str) -> tuple[str, ...]:
    """A handoff back to an earlier agent takes away those in between."""
    return givers[: givers.index(taker)] if taker in givers else (*givers, giver)
