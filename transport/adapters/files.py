"""Files in a front end's messages, on their way in and on their way back."""

import base64
import re
import urllib.parse

from cellkeep.store_sqlite.values.arguments import InputPart
from cellkeep.store_sqlite.values.errors import InvalidRequestError, NotFoundError, StorageError
from cellkeep.store_sqlite.values.records import Message, Part
from cellkeep.transport import wire
from cellkeep.transport.server.visitor import Visitor

_INLINE_BYTES = 8 * 1024 * 1024
_STORED = re.compile(r"/v1/sessions/([^/]+)/artifacts/(\w+)$")


def as_input(session_id: str, url: str, media_type: str | None, name: str | None) -> InputPart:
    """`url` is a data URL, or the address of one of this session's artifacts."""
    if url.startswith("data:"):
        return {"type": "file", "name": name, "data": url, "media_type": media_type}
    if (stored := _STORED.search(url)) and urllib.parse.unquote(stored[1]) == session_id:
        return {"type": "file", "name": name, "artifact_id": stored[2]}
    raise InvalidRequestError(
        "Send a file's content, or upload it to this session's artifacts and send that address:"
        " the server fetches nothing."
    )


class Files:
    """An <img> can send no token, so files travel inside a history while there is room."""

    def __init__(self, visitor: Visitor, session_id: str, room: int = _INLINE_BYTES) -> None:
        self._session, self._largest = visitor.session(session_id), visitor.limits.request_bytes
        self._room, self._prefix = room, visitor.prefix

    async def made_by_the_model(self, message: Message) -> list[dict[str, str | None]]:
        parts = message.parts if message.role == "assistant" else ()
        files = [part for part in parts if part.type == "file"]
        return [{"mediaType": part.media_type, "url": await self.url(part)} for part in files]

    async def url(self, part: Part) -> str:
        if (content := await self.content(part)) is None:
            return self.address(part)
        return f"data:{part.media_type};base64,{content}"

    async def content(self, part: Part) -> str | None:
        """The file in base64, or `None` if the client must fetch it from `address`."""
        length = min(self._room, self._largest)
        try:
            read = await self._session.read_artifact(part.artifact_id or "", length=length)
        except (NotFoundError, StorageError):
            return None  # One lost file must not cost the client its whole history.
        if len(read.data) < read.size:
            return None
        self._room -= read.size
        return base64.b64encode(read.data).decode()

    def address(self, part: Part) -> str:
        return f"{self._prefix}{wire.session_path(self._session.id)}/artifacts/{part.artifact_id}"
