"""A chat room that shows who is there. Run it, and open the address in two tabs."""

import functools
import http.server
import os
import secrets
import threading
import urllib.parse
from pathlib import Path
from string import Template

import trio

from cellkeep import Cell, CellContext, MethodError, create_token, open_runtime, serve

room = Cell("room", ["CREATE TABLE lines (id INTEGER PRIMARY KEY, who TEXT, text TEXT NOT NULL)"])


@room.method(public=True)
def say(ctx: CellContext, text: str) -> None:
    if not 0 < len(text.strip()) <= 500:
        raise MethodError("A line has 1 to 500 characters.")
    (line,) = ctx.sql("INSERT INTO lines (who, text) VALUES (?, ?) RETURNING *", ctx.caller, text)
    ctx.broadcast("line", line)


@room.method(public=True)
def recent(ctx: CellContext) -> list:
    return ctx.sql("SELECT * FROM lines ORDER BY id DESC LIMIT 100")


@room.on_connect
@room.on_disconnect
def show_who_is_here(ctx: CellContext) -> None:
    ctx.broadcast("here", sorted({connection.caller or "admin" for connection in ctx.connections}))


class Site(http.server.BaseHTTPRequestHandler):
    """Stands in for your own site, which knows its users and gives each a session token."""

    admin_token = cellkeep_url = ""

    def do_GET(self) -> None:
        query = urllib.parse.parse_qs(urllib.parse.urlsplit(self.path).query)
        (name, *_) = query.get("name", [f"guest-{secrets.token_hex(2)}"])
        token = create_token(self.admin_token, "lobby", cell="room", subject=name, ttl=86400)
        page = Template(Path(__file__).with_name("index.html").read_text())
        self.send_response(200)
        self.send_header("content-type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(page.substitute(server=self.cellkeep_url, token=token).encode())


def admin_token() -> str:
    """It must outlast a restart, like the ports, or open pages could not come back."""
    if not (file := Path("room-token")).exists():
        file.touch(mode=0o600)
        file.write_text(secrets.token_hex())
    return file.read_text()


async def main() -> None:
    Site.admin_token = admin_token()
    site_port, port = int(os.getenv("SITE_PORT", "8000")), int(os.getenv("CELLKEEP_PORT", "8484"))
    site = http.server.ThreadingHTTPServer(("127.0.0.1", site_port), Site)
    origin = f"http://127.0.0.1:{site_port}"
    start = functools.partial(serve, port=port, token=Site.admin_token, allowed_origins=[origin])
    async with (
        open_runtime("cellkeep-data", cells=[room]) as runtime,
        trio.open_nursery() as nursery,
    ):
        Site.cellkeep_url = (await nursery.start(start, runtime)).url
        threading.Thread(target=site.serve_forever, daemon=True).start()
        print(f"Open {origin}/?name=you", flush=True)


if __name__ == "__main__":
    try:
        trio.run(main)
    except* KeyboardInterrupt:
        pass
