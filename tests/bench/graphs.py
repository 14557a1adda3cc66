"""The measures of a LangGraph graph, in cellkeep and on LangGraph's own checkpointer."""

STATES = {"MessagesState": [], "DeltaChannel": ["delta"]}
CONTENDERS = {"cellkeep": "cellkeep", "AsyncSqliteSaver": "asyncio", "SqliteSaver": "threads"}


def graphs(rig, scale):
    shapes = {
        "1 session": (1, scale(10, 1), scale(10, 1)),
        "30 sessions": (scale(30, 2), 1, scale(10, 1)),
        "1 session of 100 turns": (1, 1, 100),
    }
    # Each run takes seconds to import LangGraph, so a tiny one tries few.
    for shape, counts in list(shapes.items())[: scale(None, 1)]:
        for state, flags in list(STATES.items())[: scale(None, 1)]:
            for contender, how in CONTENDERS.items():
                rate = rig.in_process("graph", *counts, how, *flags)["turns_per_second"]
                yield f"A graph's turns a second, {shape}, {state}", contender, rate


def graph_disk(rig, scale):
    for state, flags in list(STATES.items())[scale(0, 1) :]:
        for contender in ("cellkeep", "SqliteSaver"):
            measured = rig.in_process("graph", 1, 1, scale(200, 2), CONTENDERS[contender], *flags)
            yield f"A graph's disk after 200 turns, MB, {state}", contender, measured["bytes"] / 1e6
