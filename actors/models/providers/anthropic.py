"""Anthropic's models, through the official SDK."""

import functools
import os
import urllib.parse
from collections.abc import Mapping
from typing import Any

from cellkeep.actors import extras
from cellkeep.actors.models import conversation
from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import ModelRequest, Reply
from cellkeep.actors.models.providers import (
    anthropic_replies,
    anthropic_requests,
    refusals,
    streams,
)
from cellkeep.actors.models.providers.quirks import Dialect, Quirks
from cellkeep.store_sqlite.values.errors import InvalidRequestError

_ANTHROPIC = "https://api.anthropic.com"
_MOST_PAUSES = 20


class AnthropicModel:
    """`base_url` and `api_key` default to `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`.

    `silence_timeout` is how many seconds the server may send nothing. Any other keyword, such
    as `thinking`, goes into the request. `cache_control=None` turns prompt caching off.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_tokens: int = 8192,
        silence_timeout: float = 300.0,
        headers: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> None:
        self.name = name
        self._base_url = base_url
        self._api_key = api_key
        self._max_tokens = max_tokens
        self._silence_timeout = silence_timeout
        self._headers = {name: str(value).strip() for name, value in dict(headers or {}).items()}
        self._settings = settings
        self._recorded_provider = "anthropic"
        self._recorded_settings = {"max_tokens": max_tokens, **settings}
        self._dialect = Dialect(anthropic_requests.COMPLAINTS)

    def __repr__(self) -> str:
        return f"AnthropicModel({self.name!r})"

    @property
    def _url(self) -> str:
        return (self._base_url or os.environ.get("ANTHROPIC_BASE_URL") or _ANTHROPIC).strip()

    @property
    def _key(self) -> str:
        return (self._api_key or os.environ.get("ANTHROPIC_API_KEY") or "").strip()

    def _check_ready(self) -> None:
        extras.require("anthropic", "anthropic")
        stand_ins = ("ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN")
        if not (self._key or self._base_url or any(map(os.environ.get, stand_ins))):
            raise InvalidRequestError(
                f"The model anthropic:{self.name} needs a key. Set ANTHROPIC_API_KEY.",
                cause="missing_api_key",
            )

    def _open_client(self) -> Any:
        # The SDK wants some credential, even for a local server that asks for none.
        key = self._key or (None if os.environ.get("ANTHROPIC_AUTH_TOKEN") else "none")
        base_url, _, query = self._url.partition("?")
        return extras.require("anthropic", "anthropic").AsyncAnthropic(
            api_key=key,
            base_url=base_url,
            default_query=dict(urllib.parse.parse_qsl(query)),
            default_headers=self._headers,
            max_retries=0,
            timeout=streams.timeout(self._silence_timeout),
        )

    async def generate(self, request: ModelRequest, reply: Reply) -> None:
        """Stream one reply."""
        await self._dialect.ask(request, reply, functools.partial(self._ask, request, reply))

    async def _ask(self, request: ModelRequest, reply: Reply, quirks: Quirks) -> None:
        source = conversation.source_of("anthropic", self._url, self.name)
        target = Target(self.name, source, self._settings, quirks)
        body = await anthropic_requests.body(request, target)
        reader = anthropic_replies.Reader(reply, source, request.tools)
        await self._post(request, body, reader)
        # While it runs its own tools, the provider may pause, and go on when it is sent its reply.
        for _ in range(_MOST_PAUSES):
            if not reader.is_paused:
                return
            so_far = {"role": "assistant", "content": anthropic_requests.sendable(reader.blocks)}
            going_on = {**body, "messages": [*body["messages"], so_far]}
            await self._post(
                request, anthropic_requests.in_container(going_on, reader.container), reader
            )
        if reader.is_paused:
            await reader.conclude("length")

    async def _post(
        self, request: ModelRequest, body: dict[str, Any], reader: streams.Reader
    ) -> None:
        import httpx2

        sdk = extras.require("anthropic", "anthropic")
        client = await request._kernel.services.get(self, self._open_client)
        token = os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()
        keys = [self._key, token, *refusals.keys_in(self._headers)]
        try:
            # The SDK's own stream hides pings, and takes a stream that was cut off for a whole one.
            async with client.messages.with_streaming_response.create(
                model=self.name,
                max_tokens=self._max_tokens,
                messages=[],
                stream=True,
                extra_body=body,
            ) as response:
                await streams.read(response.http_response, reader, keys)
        except sdk.APIStatusError as error:
            headers = error.response.headers
            raise refusals.from_response(
                error.status_code, error.response.text, headers, keys
            ) from None
        except (sdk.APIError, httpx2.HTTPError) as error:
            cause = error.__cause__ if isinstance(error, sdk.APIError) else None
            raise streams.broken(cause or error, self._url, self._silence_timeout, keys) from None
