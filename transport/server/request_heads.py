"""A request's head as an ASGI scope, with the checks of RFC 9112 and RFC 6455 that h11 leaves."""

import base64
import binascii
import re
import urllib.parse
from collections.abc import MutableMapping
from typing import Any

import h11
from starlette.datastructures import Headers

from cellkeep.store_sqlite.values.errors import InvalidRequestError

Scope = MutableMapping[str, Any]

_ABSOLUTE = re.compile(rb"https?://([^/?#]*)(.*)", re.IGNORECASE)
_HOST = re.compile(rb"(\[[0-9A-Za-z:.%_~-]+\]|[\w.~%!$&'()*+,;=-]*)(:[0-9]*)?")


class BadHeadError(InvalidRequestError):
    """A refusal for which HTTP has a status of its own."""

    status = 400
    headers: tuple[tuple[str, str], ...] = ()


def refusal(status: int, message: str, *headers: tuple[str, str]) -> BadHeadError:
    error = BadHeadError(message)
    error.status, error.headers = status, headers
    return error


def scope_of(request: h11.Request) -> Scope:
    target, headers = request.target, list(request.headers)
    if not request.http_version.startswith(b"1."):
        raise refusal(505, "This server speaks HTTP/1.1.")
    _check_headers(dict(headers), request.http_version)
    if absolute := _ABSOLUTE.fullmatch(target):
        target = absolute[2] if absolute[2].startswith(b"/") else b"/" + absolute[2]
        headers = [(b"host", absolute[1]), *(each for each in headers if each[0] != b"host")]
        _check_headers(dict(headers), request.http_version)
    raw_path, _, query = target.partition(b"?")
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": request.http_version.decode(),
        "method": request.method.decode(),
        "scheme": "http",
        "path": urllib.parse.unquote_to_bytes(raw_path).decode(errors="replace"),
        "raw_path": raw_path,
        "query_string": query,
        "headers": headers,
    }


def _check_headers(headers: dict[bytes, bytes], version: bytes) -> None:
    if not _HOST.fullmatch(headers.get(b"host", b"")):
        raise InvalidRequestError("The header Host is not a host's name.")
    if b"transfer-encoding" in headers and (b"content-length" in headers or version == b"1.0"):
        raise InvalidRequestError("Transfer-Encoding needs HTTP/1.1, and no Content-Length.")


def check_target(scope: Scope) -> None:
    """The checks that must hold under any ASGI server."""
    raw_path, path = scope.get("raw_path") or b"", scope["path"]
    try:
        urllib.parse.unquote_to_bytes(raw_path).decode()
    except UnicodeError:
        raise InvalidRequestError("The path is not UTF-8.") from None
    if b"%2f" in raw_path.lower() or (not path.isprintable() and min(path) < " "):
        raise InvalidRequestError("A name in the path has a '/' or a control character.")
    if Headers(scope=scope).get("content-encoding", "").lower() not in ("", "identity"):
        raise refusal(415, "Send the body uncompressed.", ("accept-encoding", "identity"))


def tokens_in(headers: Headers, name: str) -> set[str]:
    return {word.strip() for line in headers.getlist(name) for word in line.lower().split(",")}


def is_from_a_member(scope: Scope) -> bool:
    """Whether another node of a cluster wants a link."""
    return (b"upgrade", b"cellkeep-member") in scope["headers"] and scope["http_version"] != "1.0"


def asks_for_a_websocket(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    if scope["http_version"] == "1.0" or "websocket" not in tokens_in(headers, "upgrade"):
        return False
    if scope["method"] != "GET" or "upgrade" not in tokens_in(headers, "connection"):
        raise InvalidRequestError("A websocket opens with GET, and 'Connection: Upgrade'.")
    if headers.get("sec-websocket-version") != "13":
        supported = ("sec-websocket-version", "13"), ("upgrade", "websocket")
        raise refusal(426, "This server speaks version 13 of the websocket protocol.", *supported)
    try:
        key = base64.b64decode(headers.get("sec-websocket-key", ""), validate=True)
    except (binascii.Error, ValueError):
        key = b""
    if len(key) != 16:
        raise InvalidRequestError("The header Sec-WebSocket-Key is not 16 bytes in base64.")
    return True


def websocket_head(scope: Scope) -> bytes:
    """The head again, for the websocket library, which reads all headers as ASCII."""
    lines = [b"GET / HTTP/1.1", b"host: any", b"upgrade: websocket", b"connection: upgrade"]
    for name, value in scope["headers"]:
        if name.startswith(b"sec-websocket-"):
            if not value.isascii():
                raise InvalidRequestError(f"The header {name.decode()} is not ASCII.")
            lines.append(b"%s: %s" % (name, value))
    return b"\r\n".join([*lines, b"", b""])
