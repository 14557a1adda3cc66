"""A streaming client for the Chat Completions protocol: OpenAI, Ollama, vLLM, llama.cpp."""

from __future__ import annotations

import contextlib
import json
import os
import urllib.parse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import trio

from cellkeep.actors.models import provider
from cellkeep.actors.models.model import ModelRequest, Reply
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import InvalidRequestError, ModelError, describe
from cellkeep.store_sqlite.records import Message, Part

if TYPE_CHECKING:
    import httpx2

_OPENAI = "https://api.openai.com/v1"


class OpenAIModel:
    """`base_url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`.

    `silence_timeout` is how many seconds the server may send nothing. Any other keyword, such
    as `temperature` or `max_tokens`, goes into the request; `None` leaves a field out.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        silence_timeout: float = 120.0,
        **settings: Any,
    ) -> None:
        self.name = name
        self._base_url = base_url
        self._api_key = api_key
        self._headers = dict(headers or {})
        self._silence_timeout = silence_timeout
        self._settings = settings

    def __repr__(self) -> str:
        return f"OpenAIModel({self.name!r})"

    @property
    def _url(self) -> str:
        return (self._base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI).strip().rstrip("/")

    @property
    def _key(self) -> str:
        return (self._api_key or os.environ.get("OPENAI_API_KEY") or "").strip()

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
        import httpx2

        client = await request._host.services.get("http", _open_client)
        body = codec.encode(await self._body(request))
        headers = {"content-type": "application/json", **self._headers}
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        url = f"{self._url}/chat/completions"
        try:
            with trio.move_on_after(self._silence_timeout) as silence:
                async with client.stream("POST", url, content=body, headers=headers) as response:
                    await self._read(response, reply, silence)
                return
        except httpx2.HTTPError as error:
            host = urllib.parse.urlsplit(url).netloc.rpartition("@")[2]
            reason = provider.without_key(describe(error), self._key)
            raise ModelError(
                f"The model's server at {host} failed: {reason}", cause="connection", retryable=True
            ) from None
        raise provider.silence(self._silence_timeout)

    async def _read(self, response: httpx2.Response, reply: Reply, timer: trio.CancelScope) -> None:
        import httpx2

        if response.status_code != 200:
            detail = (await response.aread()).decode(errors="replace")
            raise provider.refusal(response.status_code, detail, response.headers, self._key)
        if "text/event-stream" not in (kind := response.headers.get("content-type", "nothing")):
            raise ModelError(
                f"The model's server sent {kind}, not a stream. Does its base URL end in /v1?",
                cause="not_a_stream",
            )
        reader = _StreamReader(reply, self._key)
        async with contextlib.aclosing(aiter(httpx2.EventSource(response))) as events:  # type: ignore[type-var]
            async for event in events:
                timer.relative_deadline = self._silence_timeout
                await reader.take(event.data)
        await reader.finish()

    async def _body(self, request: ModelRequest) -> dict[str, Any]:
        messages = [{"role": "system", "content": request.instructions}] * bool(
            request.instructions
        )
        for message in request.messages:
            opening = all(sent["role"] == "system" for sent in messages[-1:])
            if message.role != "assistant" or message.text or message.tool_calls:
                messages.append(await _translate(request, message, opening))
        if messages and messages[-1]["role"] == "assistant":
            messages.append({"role": "user", "content": provider.GO_ON})
        tools = [{"type": "function", "function": attrs.asdict(tool)} for tool in request.tools]
        body = {
            "model": self.name,
            "messages": messages,
            "tools": tools or None,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._settings,
        }
        return {name: value for name, value in body.items() if value is not None}


def _open_client() -> httpx2.AsyncClient:
    import httpx2

    # The silence timeout is the only one, and the number of awake sessions the only limit.
    return httpx2.AsyncClient(timeout=None, limits=httpx2.Limits(max_connections=None))


async def _translate(request: ModelRequest, message: Message, opening: bool) -> dict[str, Any]:
    if message.role == "tool":
        content = provider.result_text(message)
        return {"role": "tool", "tool_call_id": message.call_id, "content": content}
    if message.role != "assistant" and any(part.type == "file" for part in message.parts):
        return {"role": "user", "content": [await _content(request, p) for p in message.parts]}
    if message.role != "assistant":
        # Many chat templates allow a system message only at the start.
        return {"role": message.role if opening else "user", "content": message.text}
    translated: dict[str, Any] = {"role": "assistant", "content": message.text or None}
    if message.tool_calls:
        translated["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    # Strict servers refuse a history that holds the model's own broken JSON.
                    "arguments": codec.to_text(
                        call.arguments if isinstance(call.arguments, dict) else {}
                    ),
                },
            }
            for call in message.tool_calls
        ]
    return translated


async def _content(request: ModelRequest, part: Part) -> dict[str, Any]:
    shown = await provider.show_file(request, part) if part.type == "file" else part.text
    if isinstance(shown, str):
        return {"type": "text", "text": shown}
    url = f"data:{shown.media_type};base64,{shown.base64}"
    if shown.is_image:
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": part.name or "file.pdf", "file_data": url}}


@attrs.define
class _CallInProgress:
    id: str = ""
    name: str = ""
    arguments: str = ""


class _StreamReader:
    def __init__(self, reply: Reply, key: str) -> None:
        self._reply = reply
        self._key = key
        self._calls: list[_CallInProgress] = []
        self._by_index: dict[int, _CallInProgress] = {}
        self._usage = (0, 0)
        self._finished = False
        self._half_character = ""

    async def take(self, data: str) -> None:
        if data.strip() in ("", "[DONE]"):
            return
        try:
            # Not msgspec: a server may split an emoji's surrogate pair between two chunks.
            await self._take_chunk(json.loads(data))
        except (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError):
            shown = provider.without_key(data, self._key)[:200]
            raise ModelError(
                f"The model's server sent a malformed chunk: {shown!r}",
                cause="malformed",
                retryable=True,
            ) from None

    async def _take_chunk(self, chunk: dict[str, Any]) -> None:
        if error := chunk.get("error"):
            shown = provider.without_key(str(error), self._key)
            raise ModelError(f"The model's server failed: {shown}", cause="stream", retryable=True)
        if usage := chunk.get("usage"):
            counts = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
            self._usage = (int(counts[0]), int(counts[1]))
        for choice in (chunk.get("choices") or [])[:1]:
            delta = choice.get("delta") or {}
            await self._reply.reasoning(
                delta.get("reasoning_content") or delta.get("reasoning") or ""
            )
            await self._take_text(delta.get("content") or delta.get("refusal") or "")
            for piece in delta.get("tool_calls") or ():
                self._take_call(piece)
            self._finished |= choice.get("finish_reason") not in (None, "", "error", "abort")

    async def _take_text(self, text: str) -> None:
        text = self._half_character + text
        whole = len(text) - ("\ud800" <= text[-1:] <= "\udbff")
        self._half_character = text[whole:]
        await self._reply.text(text[:whole])

    def _take_call(self, piece: dict[str, Any]) -> None:
        function = piece.get("function") or {}
        index, call_id, name = piece.get("index") or 0, piece.get("id"), function.get("name")
        call = self._by_index.get(index)
        # Some servers give every call the index 0, and only a new id tells them apart.
        unnumbered = piece.get("index") is None and not call_id
        if call is None or (
            name and call.name and (unnumbered or call_id not in (None, "", call.id))
        ):
            self._calls.append(call := _CallInProgress())
            self._by_index[index] = call
        call.id = call.id or str(call_id or "")
        call.name = call.name or str(name or "")
        arguments = function.get("arguments") or ""
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)

    async def finish(self) -> None:
        if not self._finished:
            raise provider.cut_short()
        for call in self._calls:
            await self._reply.tool_call(call.name, call.arguments, id=call.id)
        await self._reply.usage(*self._usage)
