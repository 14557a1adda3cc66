"""What the server and the client agree on."""

import urllib.parse

PROTOCOL = 1
DEFAULT_PORT = 8484
# As a websocket's `after`: only what happens from now on.
END = "end"


def session_path(session_id: str) -> str:
    return f"/v1/sessions/{urllib.parse.quote(session_id, safe='')}"
