"""A product with two tenants, and a support desk inside it: `python examples/saas/app.py`.

It needs `pip install fastapi uvicorn websockets`. Sign in as a customer and ask for a refund. Then
sign in as staff, in a private window, and approve it in the inspector's inbox.

For two processes, run `uvicorn app:app --workers 2` in this folder.
"""

import os
import secrets
import socket
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from desk import support
from fastapi import Body, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import FileResponse
from starlette.requests import HTTPConnection

from cellkeep import Access, aio

PORT = int(os.environ.get("PORT", 8000))
# Your database would have these. Staff belong to no tenant.
TENANTS = {"acme-customer": "acme", "zeta-customer": "zeta", "staff": None}


def sql(query: str, *values: str) -> list[Any]:
    """What all workers must see is in a database, and not in a variable."""
    with closing(sqlite3.connect("saas.sqlite")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS kept (kind, key, value, PRIMARY KEY (kind, key))")
        return [value for (value,) in db.execute(query, values)]


def look_up(kind: str, key: str) -> str | None:
    return next(iter(sql("SELECT value FROM kept WHERE kind = ? AND key = ?", kind, key)), None)


def keep(kind: str, key: str, value: str) -> bool:
    """`False` if the key has a value already."""
    return bool(sql("INSERT OR IGNORE INTO kept VALUES (?, ?, ?) RETURNING 1", kind, key, value))


def user_of(connection: HTTPConnection) -> str | None:
    return look_up("sign-in", connection.cookies.get("sign_in", ""))


def authenticate(connection: HTTPConnection, session_id: str | None) -> Access | None:
    if (user := user_of(connection)) == "staff":
        return Access(admin=True, subject=user)
    # No user's name has a colon, so none can pass for the start of another's.
    if user and session_id and session_id.startswith(f"{user}:"):
        return Access(subject=user, agent="support", claims={"tenant": TENANTS[user]})
    return None


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    keep("secret", "webhooks", secrets.token_urlsafe())
    os.environ.setdefault("WEBHOOK_SECRET", look_up("secret", "webhooks") or "")
    os.environ.setdefault("WEBHOOK_URL", f"http://127.0.0.1:{PORT}/webhooks")
    async with aio.open_runtime("cellkeep-data", [support], shared=True) as runtime:
        app.mount("/agents", aio.asgi(runtime, authenticate=authenticate))
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/")
def home() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.post("/sign-in")
def sign_in(user: Annotated[str, Body(embed=True)], request: Request, response: Response) -> None:
    """A real product would check a password here."""
    if user not in TENANTS:
        raise HTTPException(404, "There is no such user.")
    sql("DELETE FROM kept WHERE kind = 'sign-in' AND key = ?", request.cookies.get("sign_in", ""))
    keep("sign-in", cookie := secrets.token_urlsafe(), user)
    response.set_cookie("sign_in", cookie, httponly=True, samesite="lax")


@app.get("/me")
def me(request: Request) -> str | None:
    return user_of(request)


@app.post("/webhooks")
def take_webhook(body: dict[str, str], x_secret: Annotated[str, Header()]) -> None:
    """It stands for another service, such as a CRM."""
    if not secrets.compare_digest(x_secret.encode(), os.environ["WEBHOOK_SECRET"].encode()):
        raise HTTPException(403)
    if keep("webhook", body["key"], body["text"]):
        print(f"Webhook: {body['session']} was told {body['text']!r}", flush=True)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", PORT))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    os.environ.setdefault("WEBHOOK_URL", f"{url}/webhooks")
    print(f"Open {url}/", flush=True)
    # Without the timeout, uvicorn would wait for ever for open streams before it stops.
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
