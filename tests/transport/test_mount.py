"""cellkeep inside an app that signs its users in with a cookie."""

import contextvars
import json
import threading

import httpx2
import pytest
import trio
import trio_websocket
from starlette.exceptions import HTTPException

from cellkeep import (
    Access,
    Cell,
    CellkeepError,
    ForbiddenError,
    InvalidRequestError,
    Limits,
    ToolContext,
    UnauthorizedError,
    connect,
    create_token,
    tool,
)
from cellkeep.testing import call, open_test_runtime
from tests.support.helpers import finish, hangs_on, results, scripted, until
from tests.support.mounted import HOSTS, mounted
from tests.transport.test_access import ROUTES, USER

on_each_host = pytest.mark.parametrize("host", HOSTS)


@tool
async def who(ctx: ToolContext) -> list:
    return [ctx.caller, ctx.claims]


AGENTS = [
    scripted(call("who"), "done", tools=[who], each_turn=True),
    scripted(hangs_on("wait", "half "), name="slow", each_turn=True),
]


class Users:
    def __init__(self):
        self.tenants, self.asked = {"ann": "acme", "bob": "zeta"}, []

    async def authenticate(self, connection, session_id):
        self.asked.append(session_id)
        if (user := connection.cookies.get("user")) == "staff":
            return Access(admin=True, subject="staff")
        if user in self.tenants and session_id and session_id.startswith(f"{user}-"):
            return Access(subject=user, agent="bot", claims={"tenant": self.tenants[user]})
        return None


def browser_of(user, server, **options):
    cookies = {"user": user} if user else None
    return httpx2.AsyncClient(base_url=server.url, cookies=cookies, trust_env=False, **options)


def socket_of(user, server, session_id, *headers):
    url = f"ws{server.url[4:]}/v1/sessions/{session_id}/ws"
    return trio_websocket.open_websocket_url(
        url, extra_headers=[("cookie", f"user={user}"), *headers]
    )


async def status_of_a_socket(*arguments):
    try:
        async with socket_of(*arguments):
            return 101
    except trio_websocket.ConnectionRejected as refusal:
        return refusal.status_code


@on_each_host
async def test_the_python_client_works_with_the_app_s_cookie(tmp_path, host):
    async with (
        mounted(tmp_path, AGENTS, host=host, authenticate=Users().authenticate) as (_, server),
        connect(server.url, headers={"Cookie": "user=ann"}) as client,
    ):
        session = client.session("ann-1")
        events = [event async for event in (await session.execute("go")).events()]
        assert "".join(e.text for e in events if e.type == "text_delta") == "done"
        assert [m.result for m in await results(session)] == [["ann", {"tenant": "acme"}]]
        added = await session.add_artifact(b"x" * 300_000, media_type="text/plain")
        assert (await session.read_artifact(added.id)).data == b"x" * 300_000
        with pytest.raises(UnauthorizedError):
            await client.session("bob-1").snapshot()
        with pytest.raises(ForbiddenError, match="for the agent 'bot'"):
            await session.execute("go", agent="slow")
        with pytest.raises(ForbiddenError, match="Only an admin"):
            await client.session("ann-1", caller="bob").snapshot()


@on_each_host
async def test_no_route_reaches_another_user_s_session(tmp_path, host):
    users = Users()
    async with (
        mounted(tmp_path, AGENTS, host=host, authenticate=users.authenticate) as (runtime, server),
        # Hypercorn drops a connection whose request was answered before it was read.
        browser_of("bob", server, headers={"connection": "close"}) as bob,
    ):
        await finish(runtime.session("ann-1"), "a secret")
        before = await runtime.session("ann-1").snapshot()
        for route, (_, body) in ROUTES.items():
            method, path = route.format(id="ann-1", agent="bot", artifact_id="a").split()
            body = body and json.loads(json.dumps(body).replace('"s"', '"ann-1"'))
            for query in ("", "?session=bob-1", "?id=bob-1"):
                response = await bob.request(method, path + query, json=body)
                is_harmless = query == "?session=bob-1" and path.endswith(
                    ("agents", "json", "down")
                )
                assert response.status_code == (200 if is_harmless else 401), route
        assert await status_of_a_socket("bob", server, "ann-1") == 401
        assert await runtime.session("ann-1").snapshot() == before
        for path in ("/healthz", "/", "/inspector/app.js", "/cellkeep.js"):
            assert (await bob.get(path, headers={"cookie": ""})).status_code == 200


@pytest.mark.parametrize("sub_agents", [False, True])
async def test_a_rule_by_prefix_does_not_open_a_sub_agent_s_session(tmp_path, sub_agents):
    def by_prefix(connection, session_id):
        return Access(agent="bot", sub_agents=sub_agents) if session_id.startswith("a~") else None

    child = scripted("a secret", name="hr").as_tool()
    agent = scripted(call("hr", input="go"), "done", tools=[child])
    async with (
        mounted(tmp_path, [agent], authenticate=by_prefix) as (runtime, server),
        browser_of("ann", server) as ann,
    ):
        await finish(runtime.session("a~1"))
        (id,) = {each.id for each in (await runtime.sessions()).sessions} - {"a~1"}
        assert (await ann.get("/v1/sessions/a~1")).status_code == 200
        for path in (f"/v1/sessions/{id}", f"/v1/chat/bot/{id}/messages"):
            assert ("a secret" in (await ann.get(path)).text) == sub_agents
        assert await status_of_a_socket("ann", server, id) == (101 if sub_agents else 403)


async def test_access_that_is_given_for_every_id_opens_no_list(tmp_path):
    def anyone(connection, session_id):
        assert threading.current_thread().name.startswith("asyncio")
        return Access(agent="bot")

    async with (
        mounted(tmp_path, AGENTS, authenticate=anyone) as (_, server),
        browser_of(None, server) as http,
    ):
        for path in ("/v1/sessions", "/v1/pending", "/metrics", "/v1/sessions/cellkeep-budget:a"):
            assert (await http.get(path)).status_code == 403


async def test_a_long_chat_is_refused_before_it_is_stored_and_cannot_change_its_id(tmp_path):
    limits, users = Limits(request_bytes=50_000, shutdown_grace_seconds=0), Users()
    old = {**USER, "id": "old", "parts": [{"type": "text", "text": "x" * 200_000}]}
    async with (
        mounted(tmp_path, AGENTS, limits=limits, authenticate=users.authenticate) as (_, server),
        browser_of("bob", server) as bob,
    ):
        for id, status in (("ann-1", 401), ("bob-1", 200)):
            body = {"id": id, "messages": [old, USER]}
            assert (await bob.post("/v1/chat/bot", json=body)).status_code == status
        twice = json.dumps(body)[:-1] + ', "id": "ann-1"}'
        assert (await bob.post("/v1/chat/bot", content=twice)).status_code == 403


@on_each_host
async def test_another_site_s_page_cannot_use_the_cookie(tmp_path, host):
    options = {"authenticate": Users().authenticate, "allowed_origins": ["https://app.example"]}
    async with (
        mounted(tmp_path, AGENTS, host=host, **options) as (runtime, server),
        browser_of("ann", server) as ann,
    ):
        path, go = "/v1/sessions/ann-1/execute", {"input": "go"}
        for origin in ("https://evil.example", "null", "http://127.0.0.1:1"):
            assert (await ann.post(path, json=go, headers={"origin": origin})).status_code == 403
            assert await status_of_a_socket("ann", server, "ann-1", ("origin", origin)) == 403
        embedded = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}
        assert (await ann.get("/v1/sessions/ann-1", headers=embedded)).status_code == 403
        for page, status in (("https://app.example/a", 404), ("https://app.example.evil/", 403)):
            shown = await ann.get("/v1/sessions/ann-1", headers=embedded | {"referer": page})
            assert shown.status_code == status
        assert (await runtime.sessions()).sessions == ()
        allowed = await ann.post(path, json=go, headers={"origin": "https://app.example"})
        assert allowed.headers["access-control-allow-credentials"] == "true"
        own = ("origin", f"http://127.0.0.1:{server.port}")
        assert await status_of_a_socket("ann", server, "ann-1", own) == 101


def raising(error):
    async def authenticate(connection, session_id):
        raise error

    return authenticate


@pytest.mark.parametrize(
    ("authenticate", "status"),
    [
        (raising(OSError("password=hunter2")), 500),
        (raising(HTTPException(401)), 401),
        (raising(HTTPException(403, "Not yours.")), 403),
        (raising(HTTPException(429)), 429),
        (lambda connection, id: True, 500),
        (lambda connection, id: Access(subject="ann"), 500),
        (lambda connection: Access(admin=True), 500),
    ],
)
async def test_an_authenticate_that_fails_lets_nobody_in(tmp_path, authenticate, status):
    async with (
        mounted(tmp_path, AGENTS, authenticate=authenticate) as (runtime, server),
        browser_of("ann", server) as ann,
    ):
        response = await ann.post("/v1/sessions/ann-1/execute", json={"input": "go"})
        assert (response.status_code, "hunter2" in response.text) == (status, False)
        assert await status_of_a_socket("ann", server, "ann-1") == status
        assert (await runtime.sessions()).sessions == ()


@pytest.mark.parametrize("change", ["leaves", "moves", "hangs"])
async def test_a_socket_and_a_stream_end_with_their_user_s_access(tmp_path, change):
    import asyncio

    users = Users()

    async def authenticate(connection, session_id):
        if change == "hangs" and "ann" not in users.tenants:
            await asyncio.Event().wait()
        return await users.authenticate(connection, session_id)

    async with (
        mounted(tmp_path, AGENTS, authenticate=authenticate, recheck_seconds=1) as (_, server),
        browser_of("ann", server) as ann,
        socket_of("ann", server, "ann-1") as websocket,
        ann.stream(
            "GET", "/v1/sessions/ann-1/events", headers={"accept": "text/event-stream"}
        ) as sse,
    ):
        assert "hello" in json.loads(await websocket.get_message())
        users.tenants = {"ann": "other"} if change == "moves" else {}
        error = json.loads(await websocket.get_message())["error"]
        assert error["retryable"] == (change != "leaves")
        assert await sse.aread() == b""
        with pytest.raises(trio_websocket.ConnectionClosed):
            await websocket.get_message()


async def test_a_stream_whose_reader_has_gone_is_let_go(tmp_path):
    async with (
        mounted(tmp_path, AGENTS, authenticate=Users().authenticate) as (_, server),
        browser_of("staff", server) as staff,
    ):
        async with staff.stream(
            "GET", "/v1/sessions/s/events", headers={"accept": "text/event-stream"}
        ):
            assert "cellkeep_connections 2\n" in (await staff.get("/metrics")).text
        with trio.fail_after(30):
            while "cellkeep_connections 1\n" not in (await staff.get("/metrics")).text:
                await trio.sleep(0.1)


async def test_authenticate_sees_the_request_s_context_and_a_socket_s_token(tmp_path):
    seen, variable = [], contextvars.ContextVar("variable")

    async def with_middleware(app, *rest):
        async def outer(scope, receive, send):
            variable.set("of the request")
            await app({**scope, "session": {"user": "ann"}}, receive, send)

        await HOSTS[0](outer, *rest)

    async def authenticate(connection, session_id):
        seen.append(
            (variable.get(), connection.session["user"], connection.headers["authorization"])
        )
        return Access(agent="bot")

    async with mounted(tmp_path, AGENTS, host=with_middleware, authenticate=authenticate) as (
        _,
        server,
    ):
        url = f"ws{server.url[4:]}/v1/sessions/s/ws"
        async with trio_websocket.open_websocket_url(
            url, subprotocols=["cellkeep", "cellkeep.token.YWJj"]
        ):
            assert seen == [("of the request", "ann", "Bearer abc")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"admin": True, "agent": "bot"},
        {"admin": "no"},
        {"agent": "bot", "scopes": ["admin"]},
        {"agent": "bot", "subject": object()},
    ],
)
def test_access_that_is_ambiguous_is_refused(options):
    with pytest.raises(InvalidRequestError):
        Access(**options)


async def test_a_back_end_acts_for_a_user(tmp_path, served):
    async with served(tmp_path, AGENTS, token="admin") as (runtime, server):
        async with connect(server.url, "admin") as client:
            for number, sessions in enumerate([runtime, client]):
                for caller in ("Zoë\n", 7, None):
                    session = sessions.session(
                        f"s{number}", caller=caller, claims=caller and {"a": 1}
                    )
                    await finish(session)
                assert [m.result for m in await results(session)] == [
                    ["Zoë\n", {"a": 1}],
                    ["7", {"a": 1}],
                    [None, {}],
                ]
        async with connect(server.url, create_token("admin", "s0", agent="bot")) as client:
            with pytest.raises(ForbiddenError):
                await client.session("s0", claims={"role": "staff"}).execute("go")


async def test_acting_for_a_user_lasts_through_a_crash_in_the_test_kit():
    async with open_test_runtime(AGENTS) as runtime:
        session = runtime.session("s", caller="ann")
        await runtime.crash()
        await finish(session)
        assert [m.result for m in await results(session)] == [["ann", {}]]
        with pytest.raises(CellkeepError, match="by an id"):
            runtime.session("s", caller=object())


room = Cell("room", [])


@room.on_connect
def greet(ctx, connection):
    ctx.broadcast("welcome", connection.caller, to=connection)


@room.method(public=True)
def whisper(ctx, to: str | int | None) -> None:
    ctx.broadcast("psst", to, to=to)
    ctx.broadcast("all")


async def test_a_broadcast_reaches_only_those_it_is_for(tmp_path, served):
    async def heard(websocket):
        names = []
        while "all" not in names:
            frame = json.loads(await websocket.get_message())
            names += [event.get("data") or event["name"] for event in frame.get("events", ())]
        return names

    def socket(user):
        token = create_token("admin", "r", cell="room", subject=user)
        url = f"ws{server.url[4:]}/v1/sessions/r/ws"
        return trio_websocket.open_websocket_url(
            url, extra_headers=[("authorization", f"Bearer {token}")]
        )

    async with (
        served(tmp_path, [], cells=[room], token="admin") as (runtime, server),
        socket("ann") as first,
        socket("ann") as second,
        socket("17") as other,
    ):
        onlooker = runtime.session("r").events()
        with trio.move_on_after(0.2):
            await anext(onlooker)
        with pytest.raises(CellkeepError, match="leave it out"):
            await whisper(runtime.session("r"), None)
        await whisper(runtime.session("r"), "ann")
        assert [await heard(each) for each in (first, second, other)] == [
            ["ann", "ann", "all"],
            ["ann", "ann", "all"],
            ["17", "all"],
        ]
        await whisper(runtime.session("r"), 17)
        assert await heard(other) == [17, "all"]
        assert (await until(onlooker, "broadcast"))[0].name == "all"
