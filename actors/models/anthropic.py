"""Anthropic's models, through the official SDK."""

import os
import re
from collections.abc import Sequence
from typing import Any

import trio

from cellkeep.actors import extras
from cellkeep.actors.models import provider
from cellkeep.actors.models.model import ModelRequest, Reply
from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import InvalidRequestError, ModelError, describe
from cellkeep.store_sqlite.records import Message, Part

Block = dict[str, Any]


class AnthropicModel:
    """`base_url` and `api_key` default to `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`.

    `silence_timeout` is how many seconds the server may send nothing. Any other keyword, such
    as `thinking`, goes into the request.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_tokens: int = 8192,
        silence_timeout: float = 300.0,
        **settings: Any,
    ) -> None:
        self.name = name
        self._base_url = base_url
        self._api_key = api_key
        self._max_tokens = max_tokens
        self._silence_timeout = silence_timeout
        self._settings = settings

    def __repr__(self) -> str:
        return f"AnthropicModel({self.name!r})"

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
        return extras.require("anthropic", "anthropic").AsyncAnthropic(
            api_key=key, base_url=self._base_url, max_retries=0, timeout=None
        )

    async def generate(self, request: ModelRequest, reply: Reply) -> None:
        """Stream one reply."""
        import httpx2

        sdk = extras.require("anthropic", "anthropic")
        client = await request._host.services.get(self, self._open_client)
        fields = await _fields(request)
        reader = _StreamReader(reply)
        try:
            with trio.move_on_after(self._silence_timeout) as timer:
                stream = await client.messages.create(
                    model=self.name,
                    max_tokens=self._max_tokens,
                    stream=True,
                    extra_body=self._settings,
                    **fields,
                )
                async with stream:
                    async for event in stream:
                        timer.relative_deadline = self._silence_timeout
                        await reader.take(event)
        except sdk.APIStatusError as error:
            # An error in mid-stream comes with the status of the response that carried it.
            status = 529 if error.status_code == 200 else error.status_code
            raise provider.refusal(
                status, error.message, error.response.headers, self._key
            ) from None
        except (sdk.APIError, httpx2.HTTPError, ValueError) as error:
            reason = provider.without_key(describe(error), self._key)
            message = f"The model's server failed: {reason}"
            raise ModelError(message, cause="connection", retryable=True) from None
        if timer.cancelled_caught:
            raise provider.silence(self._silence_timeout)
        await reader.finish()


async def _fields(request: ModelRequest) -> dict[str, Any]:
    system = [request.instructions]
    messages: list[Block] = []
    for message in request.messages:
        if message.role == "system" and not messages:
            system.append(message.text)
        elif blocks := await _blocks(request, message):
            role = "assistant" if message.role == "assistant" else "user"
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": []})
            messages[-1]["content"] += blocks
    if messages and messages[-1]["role"] == "assistant":
        messages.append({"role": "user", "content": [{"type": "text", "text": provider.GO_ON}]})
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
        for tool in request.tools
    ]
    fields = {"system": "\n\n".join(filter(None, system)), "messages": messages, "tools": tools}
    return {name: value for name, value in fields.items() if value}


async def _blocks(request: ModelRequest, message: Message) -> Sequence[Block]:
    if message.role == "tool":
        return [
            {
                "type": "tool_result",
                "tool_use_id": _call_id(message.call_id or ""),
                "content": provider.result_text(message),
                "is_error": message.outcome != "ok",
            }
        ]
    blocks = [block for part in message.parts if (block := await _block(request, part))]
    return blocks + [
        {
            "type": "tool_use",
            "id": _call_id(call.id),
            "name": call.name,
            "input": call.arguments if isinstance(call.arguments, dict) else {},
        }
        for call in message.tool_calls
    ]


async def _block(request: ModelRequest, part: Part) -> Block | None:
    if part.type == "reasoning":
        # Only signed thinking may go back, and it must go back unchanged.
        if part.redacted:
            return {"type": "redacted_thinking", "data": part.signature}
        thinking = {"type": "thinking", "thinking": part.text, "signature": part.signature}
        return thinking if part.signature else None
    shown = await provider.show_file(request, part) if part.type == "file" else part.text
    if isinstance(shown, str):
        return {"type": "text", "text": shown} if shown.strip() else None
    source = {"type": "base64", "media_type": shown.media_type, "data": shown.base64}
    return {"type": "image" if shown.is_image else "document", "source": source}


def _call_id(call_id: str) -> str:
    """Another provider may have made the id, and this one allows few characters."""
    return call_id if re.fullmatch(r"[A-Za-z0-9_-]+", call_id) else codec.digest(call_id)


class _StreamReader:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._blocks: dict[int, Any] = {}
        # Each block's signature, or its call's arguments.
        self._gathered: dict[int, str] = {}
        self._input_tokens = self._output_tokens = 0
        self._finished = False

    async def take(self, event: Any) -> None:
        match event.type:
            case "message_start":
                self._count(event.message.usage)
            case "content_block_start":
                self._blocks[event.index], self._gathered[event.index] = event.content_block, ""
            case "content_block_delta":
                await self._take_delta(event.index, event.delta)
            case "content_block_stop":
                await self._close(self._blocks[event.index], self._gathered[event.index])
            case "message_delta":
                self._count(event.usage)
                self._finished |= event.delta.stop_reason is not None

    def _count(self, usage: Any) -> None:
        kinds = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        read = sum(getattr(usage, kind, None) or 0 for kind in kinds)
        self._input_tokens = read or self._input_tokens
        self._output_tokens = getattr(usage, "output_tokens", None) or self._output_tokens

    async def _take_delta(self, index: int, delta: Any) -> None:
        match delta.type:
            case "text_delta":
                await self._reply.text(delta.text)
            case "thinking_delta":
                await self._reply.reasoning(delta.thinking)
            case "signature_delta":
                self._gathered[index] += delta.signature
            case "input_json_delta":
                self._gathered[index] += delta.partial_json

    async def _close(self, block: Any, gathered: str) -> None:
        match block.type:
            case "thinking":
                await self._reply.reasoning("", signature=gathered or block.signature or None)
            case "redacted_thinking":
                await self._reply.reasoning("", signature=block.data, redacted=True)
            case "tool_use":
                await self._reply.tool_call(block.name, gathered or block.input, id=block.id)

    async def finish(self) -> None:
        # The SDK ends a stream that was cut off as if it were whole.
        if not self._finished:
            raise provider.cut_short()
        await self._reply.usage(self._input_tokens, self._output_tokens)
