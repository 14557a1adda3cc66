import asyncio

import pytest
import trio

from cellkeep import Agent


class OnTrio:
    sleep = staticmethod(trio.sleep)

    def agent(self, run, name="flow", **options):
        return Agent(name, run=run, asyncio=isinstance(self, OnAsyncio), **options)

    async def all_of(self, *functions):
        results = [None] * len(functions)

        async def one(at):
            results[at] = await functions[at]()

        async with trio.open_nursery() as nursery:
            for at in range(len(functions)):
                nursery.start_soon(one, at)
        return results

    async def first_of(self, *functions):
        results = []

        async def one(function):
            results.append(await function())
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for function in functions:
                nursery.start_soon(one, function)
        return results[0]

    async def within(self, seconds, function):
        with trio.move_on_after(seconds):
            return await function()
        return "timed out"


class OnAsyncio(OnTrio):
    sleep = staticmethod(asyncio.sleep)

    async def all_of(self, *functions):
        return await asyncio.gather(*(function() for function in functions))

    async def first_of(self, *functions):
        tasks = [asyncio.ensure_future(function()) for function in functions]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        return done.pop().result()

    async def within(self, seconds, function):
        try:
            async with asyncio.timeout(seconds):
                return await function()
        except TimeoutError:
            return "timed out"


@pytest.fixture(params=[OnTrio, OnAsyncio], ids=["trio", "asyncio"])
def on(request):
    """The same workflow, written for each library."""
    return request.param()
