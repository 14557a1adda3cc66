"""A mount among the usual parts of an asyncio app."""

import asyncio
import contextlib

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.testclient import TestClient

from cellkeep import Access, Budget, aio
from tests.support.helpers import hangs_on, scripted

GO = {"input": "go", "wait": True}


def admin(connection, session_id):
    return Access(admin=True)


def test_a_lifespan_that_runs_again_serves_its_new_runtime(tmp_path):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with aio.open_runtime(tmp_path, [scripted("ok", each_turn=True)]) as runtime:
            app.mount("/agents", aio.asgi(runtime, authenticate=admin))
            app.mount("/closed", aio.asgi(runtime, authenticate=lambda connection, id: None))
            yield

    app = Starlette(lifespan=lifespan)
    for _ in range(3):
        with TestClient(app) as client:
            assert client.post("/agents/v1/sessions/s/execute", json=GO).status_code == 200
            assert client.post("/closed/v1/sessions/s/execute", json=GO).status_code == 401


def client_of(app):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://app")


def test_a_router_that_takes_the_prefix_off_and_adds_a_slash(tmp_path):
    async def main():
        async with aio.open_runtime(tmp_path, [scripted("ok")]) as runtime:
            mounted = aio.asgi(runtime, authenticate=admin)

            async def as_litestar_does(scope, receive, send):
                path = scope["path"].removeprefix("/agents").rstrip("/") + "/"
                await mounted({**scope, "path": path}, receive, send)

            client = client_of(as_litestar_does)
            assert (await client.post("/agents/v1/sessions/é/execute", json=GO)).status_code == 200
            assert (await client.get("/agents")).headers["location"] == "/agents/"
            assert (await client.get("/agents/")).status_code == 200

    asyncio.run(main())


def test_a_refusal_keeps_its_headers_and_a_budget_s_key_uses_the_app_s_loop(tmp_path):
    def authenticate(connection, session_id):
        if session_id != "mine":
            raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})
        return Access(agent="bot")

    async def main():
        (tenant := asyncio.get_running_loop().create_future()).set_result("acme")

        async def key(ctx):
            return await asyncio.wait_for(tenant, 5)

        bot = scripted("ok", middleware=[Budget(1000, "day", key=key)])
        async with aio.open_runtime(tmp_path, [bot]) as runtime:
            client = client_of(aio.asgi(runtime, authenticate=authenticate))
            refused = await client.post("/v1/sessions/other/execute", json=GO)
            assert refused.headers.get_list("www-authenticate") == ["Basic"]
            done = await client.post("/v1/sessions/mine/execute", json=GO)
            assert done.json()["result"]["status"] == "completed"

    asyncio.run(main())


@pytest.mark.timeout(20)
def test_a_client_that_hangs_up_is_no_error_to_middleware(tmp_path):
    async def main():
        async with aio.open_runtime(tmp_path, [scripted(hangs_on("go", ""))]) as runtime:
            mounted, sent = aio.asgi(runtime, authenticate=admin), []
            body = {"type": "http.request", "body": b'{"input": "go", "wait": true}'}
            arriving = iter([body])

            async def receive():
                return next(arriving, {"type": "http.disconnect"})

            async def send(message):
                sent.append(message.get("status"))

            app = BaseHTTPMiddleware(mounted, lambda request, call_next: call_next(request))
            scope = {"type": "http", "method": "POST", "headers": [], "query_string": b""}
            await app(scope | {"path": "/v1/sessions/s/execute"}, receive, send)
            await runtime.session("s").abort()
            assert sent[0] == 499

    asyncio.run(main())
