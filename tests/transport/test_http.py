import json
import urllib.parse

import httpx2
import pytest
import trio
import trio_websocket

import cellkeep
from cellkeep import InvalidRequestError, Limits, TransportError
from tests.support.helpers import finish, hangs_on, scripted

AGENTS = [scripted(hangs_on("wait", "half ", otherwise="hi there"), each_turn=True)]
LIMITS = Limits(request_bytes=100_000, shutdown_grace_seconds=0)


@pytest.fixture
async def site(served, tmp_path):
    async with served(
        tmp_path, AGENTS, LIMITS, allowed_origins=["https://App.example:443/"]
    ) as both:
        yield both


@pytest.fixture
async def http(site):
    async with httpx2.AsyncClient(base_url=site[1].url, trust_env=False) as client:
        yield client


def socket_to(server, path="s/ws", **options):
    url = f"ws{server.url[4:]}/v1/sessions/{path}"
    return trio_websocket.open_websocket_url(url, **options)


async def frame(websocket, key):
    while key not in (received := json.loads(await websocket.get_message())):
        pass
    return received


async def test_a_turn_over_plain_http(http):
    path = f"/v1/sessions/{urllib.parse.quote('Zoë %41 ?#', safe='')}"
    assert (await http.get(path)).status_code == 404
    body = b"\xef\xbb\xbf" + json.dumps({"input": "go", "wait": True}).encode()
    answer = (await http.post(f"{path}/execute", content=body)).json()
    assert (answer["replayed"], answer["result"]["text"]) == (False, "hi there")
    snapshot = (await http.get(path)).json()
    assert (snapshot["id"], snapshot["messages"][1]["parts"][0]["text"]) == (
        "Zoë %41 ?#",
        "hi there",
    )
    page = (await http.get(f"{path}/events", params={"after": 1, "limit": 2})).json()
    assert ([e["seq"] for e in page["events"]], page["more"]) == ([2, 3], True)
    assert page["cursor"] == f"{snapshot['epoch']}:3"
    assert len((await http.post(f"{path}/runs")).json()["runs"]) == 1
    assert (await http.get("/v1/agents")).json()["agents"][0]["name"] == "bot"
    assert (await http.head("/healthz")).status_code == 200


async def test_the_session_list_is_paged_and_searchable(site, http):
    for number in range(5):
        await finish(site[0].session(f"s{number}%"))
    first = (await http.get("/v1/sessions?limit=3")).json()
    rest = (await http.get("/v1/sessions", params={"after": first["next"]})).json()
    assert [row["id"][1] for row in first["sessions"] + rest["sessions"]] == list("43210")
    assert rest["next"] is None
    found = (await http.get("/v1/sessions", params={"search": "S3%"})).json()
    assert [row["id"] for row in found["sessions"]] == ["s3%"]


async def test_server_sent_events_honour_last_event_id(site, http):
    await site[0].session("s").execute("wait")
    headers = {"accept": "text/event-stream", "last-event-id": "1"}
    async with http.stream("GET", "/v1/sessions/s/events?after=0", headers=headers) as response:
        events = aiter(httpx2.EventSource(response))
        message, partial = await anext(events), await anext(events)
        await events.aclose()
    assert (message.json()["seq"], message.id[-2:]) == (2, ":2")
    assert (partial.json()["type"], partial.json()["text"]) == ("partial", "half ")


@pytest.mark.parametrize(
    ("path", "body", "status", "complaint"),
    [
        ("s/execute", b"{", 400, "not valid JSON"),
        ("s/execute", b"\xff", 400, "not valid JSON"),
        ("s/execute", b"[]", 400, "JSON object"),
        ("s/execute", b"{}", 400, "input"),
        ("s/execute", b'{"input": "\\ud800"}', 400, "JSON"),
        ("s/execute", b'{"input": "x", "on_bussy": 1}', 400, "on_bussy"),
        ("s/execute", b'{"input": "x", "expect": {"run": 1}}', 400, "expect.run"),
        ("s/execute", b'{"input": "x", "wait": "yes"}', 400, "wait"),
        ("s/execute", b'{"input": "x", "agent": "nobody"}', 404, "The agents are: bot"),
        ("s/save_state", b'{"version": 0, "state": %s}' % (b"[" * 70 + b"]" * 70), 400, "nested"),
        ("s/save_state", b"[" * 50_000, 400, "nested"),
        ("s/save_state", b'{"version": 99999999999999999999999, "state": 1}', 400, "version"),
        ("s/execute", b" " * 3_000_000, 413, "limit"),
        ("s/dance", b"{}", 404, "no operation"),
        ("a%2Fb/execute", b"{}", 400, "'/'"),
        ("%ff/execute", b"{}", 400, "UTF-8"),
        ("x" * 201 + "/execute", b"{}", 400, "session id"),
        ("s", b"{}", 405, "method"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_request_gets_a_clear_error(site, http, path, body, status, complaint):
    response = await http.post(f"/v1/sessions/{path}", content=body)
    assert response.status_code == status
    assert complaint in response.json()["error"]["message"]
    assert (await http.get("/v1/sessions")).json()["sessions"] == []


UPGRADE = b"GET /v1/sessions/s/ws HTTP/1.1\r\nhost: localhost\r\nupgrade: websocket\r\n"


@pytest.mark.parametrize(
    "raw",
    [
        b"\x16\x03\x01nonsense\r\n\r\n",
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\nhost: localhost\r\nx: " + b"y" * 200_000,
        b"POST /v1/sessions/s/execute HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n",
        UPGRADE + b"\r\n",
        UPGRADE + b"connection: upgrade\r\nsec-websocket-key: \xe9\r\n\r\n",
        UPGRADE
        + b"connection: upgrade\r\nsec-websocket-version: 7\r\nsec-websocket-key: a\r\n\r\n",
    ],
    ids=range(7),
)
@pytest.mark.own_server
async def test_malformed_http_is_refused_and_the_server_goes_on(site, http, caplog, raw):
    async with await trio.open_tcp_stream("127.0.0.1", site[1].port) as stream:
        await stream.send_all(raw)
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 4")
    assert (await http.get("/healthz")).status_code == 200
    assert "Traceback" not in caplog.text


@pytest.mark.own_server
async def test_other_sites_and_rebound_names_are_kept_out(site, http):
    for headers, status in [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"host": "other.example"}, 403),
        ({"host": "127.0.0.1.other.example"}, 403),
        ({"origin": site[1].url}, 200),
        ({"host": "[::1]:80"}, 200),
    ]:
        assert (await http.post("/v1/sessions/s/snapshot", headers=headers)).status_code == status
    preflight = {"origin": "https://app.example", "access-control-request-method": "POST"}
    allowed = await http.options("/v1/sessions/s/execute", headers=preflight)
    assert allowed.headers["access-control-allow-origin"] == "https://app.example"
    with pytest.raises(trio_websocket.ConnectionRejected) as refusal:
        async with socket_to(site[1], extra_headers=[(b"origin", b"https://other.example")]):
            pass
    assert refusal.value.status_code == 403


async def test_the_socket_answers_bad_requests_and_stays_open(site):
    async with socket_to(site[1]) as websocket:
        hello = (await frame(websocket, "hello"))["hello"]
        assert (hello["protocol"], hello["epoch"], hello["seq"]) == (1, None, 0)
        for bad, id, code in [
            ("{", None, "invalid_request"),
            (b"\xff", None, "invalid_request"),
            ('{"id": 1, "op": []}', 1, "invalid_request"),
            ('{"id": "b", "op": "dance"}', "b", "not_found"),
            (
                json.dumps({"id": 3, "op": "execute", "args": {"input": "x" * 100_001}}),
                3,
                "too_large",
            ),
        ]:
            await websocket.send_message(bad)
            answer = await frame(websocket, "error")
            assert (answer["id"], answer["error"]["code"]) == (id, code)
        await websocket.send_message('{"id": 4, "op": "execute", "args": {"input": "go"}}')
        events = await frame(websocket, "events")
        assert events["events"][0]["type"] == "run_started"


async def test_requests_on_one_socket_are_applied_in_order(site):
    async with socket_to(site[1]) as websocket:
        for version in range(100):
            arguments = {"state": version, "version": version}
            await websocket.send_message(
                json.dumps({"id": version, "op": "save_state", "args": arguments})
            )
        assert all(["result" in await frame(websocket, "id") for _ in range(100)])


@pytest.mark.own_server
async def test_a_busy_port_and_an_open_address_are_refused(site):
    runtime, server = site
    with pytest.raises(TransportError, match="in use"):
        await cellkeep.serve(runtime, port=server.port)
    with pytest.raises(InvalidRequestError, match="admin token"):
        await cellkeep.serve(runtime, host="0.0.0.0", port=0)
