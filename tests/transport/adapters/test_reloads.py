"""A page that reloads in the middle of a reply still gets that reply."""

import threading

import httpx2

from tests.support.helpers import eventually, scripted


async def test_a_reply_that_ends_between_the_two_requests_of_a_reload_is_streamed(served, tmp_path):
    may_end = threading.Event()  # A mount runs its agents on a loop of its own.
    agent = scripted(["It is ", lambda *_: eventually(may_end.is_set), "forty-two"])
    async with (
        served(tmp_path, [agent]) as (runtime, server),
        httpx2.AsyncClient(base_url=f"{server.url}/v1/chat/bot/s") as http,
    ):
        turn = await runtime.session("s").execute("What is it?")
        assert "forty-two" not in (await http.get("/messages")).text
        may_end.set()
        await turn.result()
        assert "forty-two" in (await http.get("/stream")).text
        assert "forty-two" in (await http.get("/messages")).text
        assert (await http.get("/stream")).status_code == 204
