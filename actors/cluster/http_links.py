"""Links between nodes, as upgraded HTTP connections."""

import functools
import ssl
import urllib.parse

import trio

from cellkeep.actors.cluster import link_tls
from cellkeep.actors.cluster.store import Store
from cellkeep.actors.runtime.ownership.members import Member
from cellkeep.actors.runtime.ownership.networks import Accept, Network, private
from cellkeep.store_sqlite.disk.forking import keep_from_children
from cellkeep.store_sqlite.values.errors import InvalidRequestError, TransportError

_EVERY_INTERFACE = ("", "0.0.0.0", "::")


def checked_url(url: str) -> str:
    url = url.strip().rstrip("/")
    try:
        parts = urllib.parse.urlsplit(url := url if "://" in url else f"http://{url}")
        is_usable = parts.scheme in ("http", "https") and not (parts.path or parts.query)
        if is_usable and (parts.hostname or "") not in _EVERY_INTERFACE and parts.port != 0:
            return url
    except ValueError:
        pass
    raise InvalidRequestError(f"{url!r} is not an address to advertise, like http://10.0.0.7:8484.")


class HttpLinks(Network):
    """With a `server` (its interface and URL), links come to that one's port."""

    silence_seconds = 10.0

    def __init__(self, store: Store, advertise: str | None, server: tuple[str, str] | None) -> None:
        self._store, self._server = store, server
        self._advertise = None if advertise is None else checked_url(advertise)
        self._identity = link_tls.Identity()

    async def listen(self, accept: Accept, task_status: trio.TaskStatus[str]) -> None:
        if self._server is not None:
            interface, url = self._server
            if interface in _EVERY_INTERFACE:
                parts = urllib.parse.urlsplit(url)
                url = _url(parts.scheme, self._store.own_address(), parts.port or 0)
            task_status.started(self._advertise or url)
            return
        parts = urllib.parse.urlsplit(self._advertise or _url("http", self._store.own_address(), 0))
        if parts.scheme != "http":
            raise InvalidRequestError(
                "Advertise an http:// address. A runtime encrypts its links by itself."
            )
        try:
            port = 80 if parts.port is None else parts.port
            listeners = await trio.open_tcp_listeners(port, host=parts.hostname)
        except OSError as error:
            raise TransportError(f"Cannot listen at {parts.geturl()}: {error.strerror}.") from None
        port = keep_from_children(listeners[0].socket).getsockname()[1]
        task_status.started(_url("http", parts.hostname or "", port))
        await trio.serve_listeners(accept, listeners)

    async def dial(self, address: str) -> trio.abc.Stream:
        parts = urllib.parse.urlsplit(address)
        host, is_secure = parts.hostname or "", parts.scheme == "https"
        stream = private(await trio.open_tcp_stream(host, parts.port or (443 if is_secure else 80)))
        if is_secure:
            return trio.SSLStream(stream, _tls(), server_hostname=host, https_compatible=True)
        return stream

    @property
    def certificate(self) -> str:
        return self._identity.certificate

    def seal_dialled(self, stream: trio.abc.Stream, member: Member) -> trio.abc.Stream:
        return link_tls.call(stream, member.certificate)

    def seal_accepted(self, stream: trio.abc.Stream) -> trio.abc.Stream:
        return self._identity.answer(stream)


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
