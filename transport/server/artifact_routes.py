"""Artifacts in and out, streamed."""

import contextlib
import re
import urllib.parse
from collections.abc import AsyncIterator

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from cellkeep.actors.api import artifact_bytes, staged_files
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.disk import blobs
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.transport.server.request_heads import tokens_in
from cellkeep.transport.server.responses import error_response, json_response
from cellkeep.transport.server.routes import guarded
from cellkeep.transport.server.visitor import Visitor

_CHUNK = 256 * 1024
_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})", re.IGNORECASE)
# Whatever the bytes and their type, a browser saves them and runs nothing.
_INERT = {
    "content-security-policy": "sandbox; default-src 'none'",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "private, no-cache",
    "accept-ranges": "bytes",
}


async def upload(request: Request, visitor: Visitor) -> Response:
    query = request.query_params
    media_type = request.headers.get("content-type") or artifacts.BYTES
    if media_type.startswith("multipart/"):
        raise InvalidRequestError("Send the file's bytes as the body, not as a form.")
    labels = media_type, query.get("description"), query.get("name")
    call = await visitor.permitted(request.path_params["id"], "add_artifact", dict(query))
    if "if-match" in request.headers:  # The address of an upload has no representation.
        return Response(None, 412)
    limit, storage = call.kernel.limits.artifact_bytes, call.kernel.platform.in_storage_thread
    artifacts.check_size(int(request.headers.get("content-length", 0)), limit)
    artifacts.describe("", 0, *labels)
    async with staged_files.staging(call.kernel) as staged:
        with contextlib.closing(blobs.Upload(staged.path_for(call.kernel))) as incoming:
            async for chunk in request.stream():
                artifacts.check_size(incoming.size + len(chunk), limit)
                await storage(incoming.write, chunk)
            artifact = artifacts.describe(await storage(incoming.finish), incoming.size, *labels)
        await artifact_bytes.attach_upload(
            call.kernel, call.session_id, call.caller, artifact, staged
        )
    return json_response(artifact)


async def download(request: Request, visitor: Visitor) -> Response:
    artifact_id = request.path_params["artifact_id"]
    arguments = {"artifact_id": artifact_id}
    call = await visitor.permitted(request.path_params["id"], "read_artifact", arguments)
    file = await artifact_bytes.begin_download(call.kernel, call.session_id, artifact_id)
    artifact = file.artifact
    name = urllib.parse.quote(artifact.name or artifact.id, safe="")
    headers = {
        **_INERT,
        "content-type": artifact.media_type,
        "content-disposition": f"attachment; filename*=UTF-8''{name}",
        "etag": f'"{artifact.hash}"',
    }
    if (status := _unmet_condition(request.headers, headers["etag"])) is not None:
        file.close()
        return Response(None, status, {name: headers[name] for name in ("etag", "cache-control")})
    is_current = request.headers.get("if-range", headers["etag"]) == headers["etag"]
    asked = request.headers.get("range", "") if is_current and request.method == "GET" else ""
    wanted = _wanted_range(asked, artifact.size)
    start, end = wanted or (0, artifact.size)
    if wanted and start >= end:
        file.close()
        response = error_response(InvalidRequestError("The range is outside the artifact."))
        response.status_code = 416
        response.headers["content-range"] = f"bytes */{artifact.size}"
        return response
    if wanted:
        headers["content-range"] = f"bytes {start}-{end - 1}/{artifact.size}"
    headers["content-length"] = str(end - start)
    return _FileResponse(file, start, end, 206 if wanted else 200, headers)


def _unmet_condition(asked: Headers, etag: str) -> int | None:
    if (tags := tokens_in(asked, "if-match")) and tags.isdisjoint(("*", etag)):
        return 412
    return None if tokens_in(asked, "if-none-match").isdisjoint(("*", etag, f"w/{etag}")) else 304


def _wanted_range(header: str, size: int) -> tuple[int, int] | None:
    found = _RANGE.fullmatch(header.strip())
    if found is None or not any(found.groups()):
        return None
    if not found[1]:
        return max(0, size - int(found[2])), size
    return int(found[1]), min(size, int(found[2]) + 1) if found[2] else size


class _FileResponse(StreamingResponse):
    def __init__(
        self,
        file: artifact_bytes.Download,
        start: int,
        end: int,
        status: int,
        headers: dict[str, str],
    ) -> None:
        self._file, self._at, self._end = file, start, end
        super().__init__(self, status, headers)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if not (size := min(_CHUNK, self._end - self._at)):
            raise StopAsyncIteration
        self._at += size
        return await self._file.read(self._at - size, size)

    async def stream_response(self, send: Send) -> None:
        with contextlib.closing(self._file):
            await super().stream_response(send)


ROUTES = [
    guarded("POST", "/v1/sessions/{id}/artifacts", upload),
    guarded("GET", "/v1/sessions/{id}/artifacts/{artifact_id}", download),
]
