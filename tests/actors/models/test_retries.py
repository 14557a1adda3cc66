"""Retries and redirects, as the providers' own SDKs have them."""

import pytest

from tests.actors.models.support import chat_with
from tests.fakes.server import fake_provider, status
from tests.support.helpers import finish

both = pytest.mark.parametrize("dialect", ["openai-chat", "anthropic"])


@both
@pytest.mark.parametrize(
    ("code", "header", "requests"),
    [(503, "x-should-retry: false", 1), (404, "x-should-retry: true", 2), (409, "a: b", 2)],
)
async def test_the_server_may_say_whether_to_ask_again(dialect, code, header, requests):
    script = status(code, headers=f"{header}\r\nretry-after-ms: 1\r\n")
    async with chat_with(script, dialect=dialect) as (session, provider):
        assert (await finish(session)).status == ("completed" if requests == 2 else "failed")
        assert len(provider.requests) == requests


async def test_openai_is_not_waited_for_beyond_two_minutes():
    async with chat_with(status(429, headers="retry-after: 121\r\n")) as (session, provider):
        assert ((await finish(session)).error.cause, len(provider.requests)) == ("rate_limited", 1)


@both
@pytest.mark.parametrize("code", [307, 308])
async def test_a_redirect_is_followed(dialect, code):
    async with fake_provider("moved", dialect=dialect) as other:
        script = status(code, headers=f"location: {other.url}{other.dialect.path}\r\n")
        async with chat_with(script, dialect=dialect) as (session, _):
            assert (await finish(session)).text == "moved"
    assert b"authorization" not in other.headers[0]


async def test_the_user_s_own_authorization_wins():
    async with chat_with(settings={"headers": {"Authorization": "Bearer mine"}}) as (
        session,
        provider,
    ):
        await finish(session)
    assert provider.headers[0][b"authorization"] == b"Bearer mine"
