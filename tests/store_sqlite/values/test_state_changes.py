"""`update_state` does to the state what it would do to a plain value, and stores only that."""

import asyncio
import collections
import copy
import functools
import heapq
import json
import random
import types

import pytest
import trio

from cellkeep import Agent, Cell, Limits, ToolContext, aio
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, results, scripted, session_files, stored_events


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from containers(inner)


def edit(seed, state):
    """A few random edits, which are the same for equal states."""
    dice = random.Random(seed)

    def value():
        fresh = [
            1,
            True,
            1.0,
            None,
            "x" * dice.randrange(40),
            {"k": [dice.randrange(9)]},
            [[], {}],
            [3, 1],
        ]
        return dice.choice(fresh)

    for _ in range(dice.randint(1, 3)):
        target = dice.choice(list(containers(state)))
        key = dice.choice("abcde") if isinstance(target, dict) else dice.randrange(len(target) or 1)
        keys = list(target) if isinstance(target, dict) else range(len(target))
        if keys and dice.random() < 0.3:
            one, other = dice.choice(keys), dice.choice(keys)
            if dice.random() < 0.5:
                target[one], target[other] = target[other], target[one]
            elif isinstance(inner := target[one], dict):
                target[one] = dice.choice(
                    [{"first": 0, **inner}, {**inner, "a": 1}, copy.deepcopy(inner)]
                )
            elif isinstance(inner, list):
                target[one] = dice.choice(
                    [[*inner, value()], [*inner[1:], 0], inner[::-1], copy.deepcopy(inner)]
                )
        elif isinstance(target, dict):
            dice.choice([
                functools.partial(target.__setitem__, key, value()), functools.partial(target.setdefault, key, value()),
                functools.partial(target.update, {key: value()}), functools.partial(target.pop, key, None),
                lambda target=target, key=key: key in target and target.update({key: target.pop(key)}),
            ])()  # fmt: skip
        elif target and all(type(item) is int for item in target):
            dice.choice(
                [
                    functools.partial(heapq.heappush, target, 0),
                    functools.partial(heapq.heappop, target),
                    target.sort,
                ]
            )()
        else:
            dice.choice([
                functools.partial(target.append, value()), functools.partial(target.extend, [value(), value()]),
                functools.partial(target.insert, key, value()), target.reverse, functools.partial(target.__delitem__, slice(key, key + 1)),
            ])()  # fmt: skip


cell = Cell("edits")


@cell.method
def edit_state(ctx, seed: int) -> None:
    ctx.update_state(functools.partial(edit, seed))


@pytest.mark.parametrize("seed", range(8))
async def test_random_edits_give_the_same_state_to_every_reader(autojump_clock, tmp_path, seed):
    state = {"padding": "x" * 20_000, "a": [{"k": [1]}, {"k": [2]}], "b": {"c": [3, 1]}}
    history = [json.dumps(state)]
    async with open_test_runtime(cells=[cell], path=tmp_path) as runtime:
        live = (session := runtime.session("s")).events()
        await session.save_state(state, 0)
        assert json.dumps((await anext(live)).state) == history[0]
        for number in range(1000 * seed, 1000 * seed + 120):
            edit(number, state)
            history.append(json.dumps(state))
            await edit_state(session, number)
            assert json.dumps((await anext(live)).state) == history[-1], number
            if not number % 50:
                await runtime.restart()
        assert [json.dumps(event.state) for event in await stored_events(session)] == history
        assert json.dumps((await session.read_events(77, limit=1)).events[0].state) == history[77]

    async def archived():
        async with aio.open_archive(tmp_path) as archive:
            return [json.dumps(event.state) async for event in archive.events("s", 33)]

    assert await trio.to_thread.run_sync(asyncio.run, archived()) == history[33:]


async def test_retention_rewinds_and_forks_keep_the_patches_that_they_need(autojump_clock):
    async def add(ctx, input):
        ctx.update_state(lambda state: state["rows"].append(input))

    async with open_test_runtime([Agent("add", run=add)], limits=Limits(keep_events=20)) as runtime:
        await (session := runtime.session("s")).save_state({"padding": "x" * 50_000, "rows": []}, 0)
        for number in range(30):
            await finish(session, str(number))
        await runtime.restart()
        snapshot, checkpoints = await session.snapshot(), (await session.checkpoints()).checkpoints
        events = (await session.read_events(snapshot.trimmed_seq)).events
        assert {event.state["rows"][-1] for event in events if event.type == "state_changed"} >= {
            "28",
            "29",
        }
        await session.fork("fork", checkpoint_id=checkpoints[-3].id)
        assert (await runtime.session("fork").snapshot()).state["rows"] == list(map(str, range(29)))
        await (await session.resume("new", checkpoint_id=checkpoints[-3].id)).result()
        await runtime.restart()
        assert (await session.snapshot()).state["rows"] == [*map(str, range(29)), "new"]


@pytest.mark.parametrize("reads", [False, True])
async def test_the_disk_grows_with_the_changes(autojump_clock, tmp_path, reads):
    async def gather(ctx, input):
        for number in range(int(input)):
            row = await ctx.step(
                "fetch", "{:0200}".format, len(ctx.state.get("rows", [])) if reads else number
            )
            ctx.update_state(lambda state: {"rows": [*state.get("rows", []), row]})  # noqa: B023

    sizes = []
    for steps in (40, 400):
        async with open_test_runtime(
            [Agent("gather", run=gather)], path=tmp_path / str(steps)
        ) as runtime:
            await finish(runtime.session("s"), str(steps))
            assert len(set((await runtime.session("s").snapshot()).state["rows"])) == steps
        sizes.append(session_files(tmp_path / str(steps))[0].stat().st_size)
    assert sizes[1] < 10 * sizes[0]


class Cart:
    def add(self, state):
        state.setdefault("cart", []).append(self.item)


def add_item(item, state):
    state.setdefault("cart", []).append(item["name"])


@pytest.mark.parametrize(
    "style", ["lambda", "shared dict", "object", "method", "partial", "helper", "iterator", "deque"]
)
@pytest.mark.parametrize("at_once", [1, 2])
async def test_a_function_sees_its_variables_as_they_were_when_it_was_given(
    autojump_clock, style, at_once
):
    async def add_items(ctx: ToolContext, names: list[str]) -> None:
        def name_now():
            return name

        row, cart, holder = {}, Cart(), types.SimpleNamespace()
        latest = collections.deque(maxlen=1)
        for name in names:
            row["name"] = cart.item = holder.name = name
            once = map(str, name)
            latest.append(name)
            ctx.update_state(
                {
                    "lambda": lambda state: {"cart": [*state.get("cart", []), name]},  # noqa: B023
                    "shared dict": lambda state: add_item(row, state),
                    "object": lambda state: state.setdefault("cart", []).append(holder.name),
                    "method": cart.add,
                    "partial": functools.partial(add_item, row),
                    "helper": lambda state: state.setdefault("cart", []).append(name_now()),
                    "iterator": lambda state: state.setdefault("cart", []).extend(once),  # noqa: B023
                    "deque": lambda state: state.setdefault("cart", []).extend(latest),
                }[style]
            )
        await trio.sleep(1)

    calls = [call("add_items", names=list(names)) for names in ("abc", "xyz")[:at_once]]
    async with open_test_runtime([scripted(calls, "ok", tools=[add_items])]) as runtime:
        await finish(session := runtime.session("s"))
        assert (
            "".join((await session.snapshot()).state["cart"])
            in (["abc"], ["abcxyz", "xyzabc"])[at_once - 1]
        )


async def test_the_state_shares_no_object_with_the_function(autojump_clock):
    async def work(ctx: ToolContext) -> None:
        row, kept = {"n": 1}, []
        ctx.update_state(lambda state: state.update(one=row, other=row))
        row["n"] = 2
        ctx.update_state(lambda state: state["one"].update(n=3) or kept.append(state["other"]))
        kept[0]["n"] = 4
        ctx.update_state(lambda state: state.update(seen=state["other"]["n"]))

    async with open_test_runtime([scripted(call("work"), "ok", tools=[work])]) as runtime:
        await finish(session := runtime.session("s"))
        assert (await session.snapshot()).state == {"one": {"n": 3}, "other": {"n": 1}, "seen": 1}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda s: {"was": s.pop("coupon")}, "edits the state, and also returns another"),
        (lambda s: s["carts"], "returns a part of the state"),
        (lambda s: s["coupon"], "returns a str"),
        (lambda s: list(s["carts"]), "returns a list"),
        (lambda s: s.get("orders", {}), "may only be a default"),
        (lambda s: s["carts"].update({7: []}), "int key 7"),
        (lambda s: s["carts"]["ann"].append((1, 2)), "tuple"),
        (lambda s: s["missing"], "KeyError"),
    ],
)
async def test_a_change_that_is_ambiguous_or_wrong_is_refused_at_once(
    autojump_clock, change, complaint
):
    async def work(ctx: ToolContext) -> None:
        ctx.update_state(change)

    before = {"coupon": "C", "carts": {"ann": []}}
    async with open_test_runtime([scripted(call("work"), "ok", tools=[work])]) as runtime:
        await (session := runtime.session("s")).save_state(before, 0)
        await finish(session)
        assert complaint in (await results(session))[0].result
        assert (await session.snapshot()).state == before
