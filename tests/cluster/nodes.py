"""Nodes of a cluster on a real Postgres, each behind relays that can cut it off."""

import contextlib
import selectors
import socket
import threading
import urllib.parse

from tests.support.processes import ServerProcess, free_port


class Relay:
    """Passes TCP on to a loopback port, or one that a function picks. While cut, nothing moves."""

    def __init__(self, target, port=0):
        self._target, self._listener = target, socket.create_server(("127.0.0.1", port))
        self.port = self._listener.getsockname()[1]
        self._is_open = threading.Event()
        self._is_open.set()
        # Given what a client sends, it may say that the answer must be lost with the connection.
        self.loses_answer = lambda data: False
        self.overhear = lambda data: None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_open.clear()

    def mend(self):
        self._is_open.set()

    def close(self):
        self.mend()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client):
        with contextlib.suppress(OSError), client, selectors.PollSelector() as ends:
            port = self._target() if callable(self._target) else self._target
            with socket.create_connection(("127.0.0.1", port)) as server:
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    ends.register(end, selectors.EVENT_READ)
                is_doomed = False
                while True:
                    for source in (key.fileobj for key, _ in ends.select()):
                        self._is_open.wait()
                        if not (data := source.recv(1 << 16)) or (source is server and is_doomed):
                            return
                        is_doomed = is_doomed or (source is client and self.loses_answer(data))
                        self.overhear(data)
                        (server if source is client else client).sendall(data)


def through(relay, url):
    parts = urllib.parse.urlsplit(url)
    return url.replace(f":{parts.port}", f":{relay.port}")


class Node(ServerProcess):
    def __init__(self, app, folder, name, database, *options, **settings):
        port = free_port()
        self.to_postgres, self.from_peers = Relay(urllib.parse.urlsplit(database).port), Relay(port)
        advertised = f"http://127.0.0.1:{self.from_peers.port}"
        options += "--cluster", through(self.to_postgres, database), "--advertise", advertised
        super().__init__(app, folder, *options, data=name, **settings)
        self.port, self.address = port, advertised

    def close(self):
        if self.process is not None:
            self.kill()
        self.to_postgres.close()
        self.from_peers.close()
