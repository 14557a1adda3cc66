"""A model at OpenAI, or at any server that speaks one of OpenAI's two protocols."""

from __future__ import annotations

import functools
import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from cellkeep.actors.models import conversation
from cellkeep.actors.models.conversation import Target
from cellkeep.actors.models.model import ModelRequest, Reply
from cellkeep.actors.models.providers import (
    chat_replies,
    chat_requests,
    refusals,
    responses_replies,
    responses_requests,
    streams,
)
from cellkeep.actors.models.providers.quirks import Dialect, Quirks
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, ModelError

if TYPE_CHECKING:
    import httpx2

_OPENAI = "https://api.openai.com/v1"
_MODELS_ONLY_IN_CHAT = re.compile(r"-search-(preview|api)|audio")


class OpenAIModel:
    """`base_url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`.

    `api` picks the protocol. Without it, OpenAI's own address gets Responses, and any other gets
    Chat Completions unless it asks for Responses. `silence_timeout` is how many seconds the server
    may send nothing. Any other keyword, such as `temperature` or `max_tokens`, goes into the
    request; `None` leaves a field out.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        silence_timeout: float = 120.0,
        api: Literal["responses", "chat"] | None = None,
        **settings: Any,
    ) -> None:
        if api not in (None, "responses", "chat"):
            raise InvalidRequestError(f"api is 'responses' or 'chat', not {api!r}.")
        self.name = name
        self._base_url = base_url
        self._api_key = api_key
        self._headers = {name: str(value).strip() for name, value in dict(headers or {}).items()}
        self._silence_timeout = silence_timeout
        self._api = api
        self._recorded_provider = "openai"
        self._longest_retry_after = 120  # As in OpenAI's SDK.
        self._settings = self._recorded_settings = settings
        self._chat = Dialect(chat_requests.COMPLAINTS)
        self._responses = Dialect(responses_requests.COMPLAINTS)
        self._was_sent_to_responses = False

    def __repr__(self) -> str:
        return f"OpenAIModel({self.name!r})"

    @property
    def _url(self) -> str:
        return (self._base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI).strip().rstrip("/")

    @property
    def _key(self) -> str:
        return (self._api_key or os.environ.get("OPENAI_API_KEY") or "").strip()

    @property
    def _is_at_openai(self) -> bool:
        """Its regions, such as eu.api.openai.com, count too."""
        host, own = (urllib.parse.urlsplit(url).netloc for url in (self._url, _OPENAI))
        return f".{host.lower()}".endswith(f".{own}")

    @property
    def _uses_responses(self) -> bool:
        if self._api is not None:
            return self._api == "responses"
        if responses_requests.only_in_chat(self._settings) or _MODELS_ONLY_IN_CHAT.search(
            self.name
        ):
            return False
        return self._was_sent_to_responses or self._is_at_openai

    @property
    def _dialect(self) -> Dialect:
        return self._responses if self._uses_responses else self._chat

    def _check_ready(self) -> None:
        if not self._url.startswith(("http://", "https://")):
            raise InvalidRequestError("OPENAI_BASE_URL must start with http:// or https://.")
        if self._url == _OPENAI and not self._key:
            raise InvalidRequestError(
                f"The model openai:{self.name} needs a key. Set OPENAI_API_KEY,"
                " or set OPENAI_BASE_URL to a local server.",
                cause="missing_api_key",
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise InvalidRequestError("OPENAI_API_KEY holds characters that no key has.")

    async def generate(self, request: ModelRequest, reply: Reply) -> None:
        """Stream one reply."""
        if not self._uses_responses:
            try:
                await self._chat.ask(
                    request, reply, functools.partial(self._by_chat, request, reply)
                )
                return
            except ModelError as error:
                if "v1/responses" not in error.message:
                    raise
                self._go_over_to_responses(error)
        await self._responses.ask(
            request, reply, functools.partial(self._by_responses, request, reply)
        )

    def _go_over_to_responses(self, refusal: ModelError) -> None:
        self._was_sent_to_responses = True
        if not self._uses_responses:
            in_the_way = responses_requests.only_in_chat(self._settings) or ["api='chat'"]
            raise ModelError(
                f"{refusal.message} To use Responses, take out {', '.join(in_the_way)}.",
                cause=refusal.cause,
            )

    async def _by_chat(self, request: ModelRequest, reply: Reply, quirks: Quirks) -> None:
        source = conversation.source_of("chat", self._url, self.name)
        target = Target(self.name, source, self._settings, quirks)
        body = await chat_requests.body(request, target, at_openai=self._is_at_openai)
        reader = chat_replies.Reader(reply, target, request.tools)
        try:
            await self._post(request, chat_requests.PATH, body, reader)
        except refusals.RejectedCallError as rejected:
            await reader.take_rejected_call(rejected.written)

    async def _by_responses(self, request: ModelRequest, reply: Reply, quirks: Quirks) -> None:
        source = conversation.source_of("responses", self._url, self.name)
        settings = responses_requests.translate_settings(self._settings)
        body = await responses_requests.body(request, Target(self.name, source, settings, quirks))
        reader = responses_replies.Reader(reply, source, body.get("max_output_tokens"))
        await self._post(request, responses_requests.PATH, body, reader)

    async def _post(
        self, request: ModelRequest, path: str, body: dict[str, Any], reader: streams.Reader
    ) -> None:
        import httpx2

        client = await request._kernel.services.get("http", _open_client)
        headers = httpx2.Headers({"authorization": f"Bearer {self._key}"} if self._key else {})
        headers.update({"content-type": "application/json"})
        headers.update(self._headers)
        base = urllib.parse.urlsplit(self._url)
        url = base._replace(path=f"{base.path.rstrip('/')}/{path}").geturl()
        keys = [self._key, *refusals.keys_in(self._headers)]
        timeout = streams.timeout(self._silence_timeout)
        try:
            async with client.stream(
                "POST", url, content=codec.encode(body), headers=headers, timeout=timeout
            ) as response:
                await streams.read(response, reader, keys)
        except httpx2.HTTPError as error:
            raise streams.broken(error, url, self._silence_timeout, keys) from None


def _open_client() -> httpx2.AsyncClient:
    import httpx2

    # The number of awake sessions is the only limit.
    return httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None), follow_redirects=True)
