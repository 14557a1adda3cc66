"""Artifacts' bytes go over HTTP, where they are not held to the size of a frame."""

import urllib.parse
from typing import Any

import msgspec

from cellkeep.actors.api.artifact_bytes import ArtifactBytes
from cellkeep.actors.api.operation_row import BaseOperation
from cellkeep.store_sqlite.board import artifacts
from cellkeep.store_sqlite.values.board_records import Artifact
from cellkeep.transport import wire
from cellkeep.transport.client.endpoint import Endpoint


async def transfer(
    endpoint: Endpoint, session_id: str, operation: BaseOperation, given: dict[str, Any]
) -> Any:
    arguments = operation.arguments.check(given, f"The arguments of {operation.name}")
    move: Any = _upload if operation.policy.transfer == "upload" else _download
    return await move(endpoint, f"{wire.session_path(session_id)}/artifacts", **arguments)


async def _upload(
    endpoint: Endpoint, path: str, data: bytes, media_type: str = artifacts.BYTES, **labels: Any
) -> Artifact:
    headers = {"content-type": artifacts.describe("", 0, media_type, None, None).media_type}
    query = {name: value for name, value in labels.items() if value is not None}
    async with endpoint.http("POST", path, content=data, headers=headers, params=query) as response:
        return msgspec.json.decode(await response.aread(), type=Artifact)


async def _download(
    endpoint: Endpoint, path: str, artifact_id: str, offset: int = 0, length: int | None = None
) -> ArtifactBytes:
    last = "" if length is None else offset + max(length, 1) - 1
    path = f"{path}/{urllib.parse.quote(artifact_id, safe='')}"
    async with endpoint.http("GET", path, headers={"range": f"bytes={offset}-{last}"}) as response:
        size = int(response.headers["content-range"].rpartition("/")[2])
        return ArtifactBytes((await response.aread())[:length] if offset < size else b"", size)
