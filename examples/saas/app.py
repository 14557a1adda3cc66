"""A product with two tenants, and a support desk inside it: `python examples/saas/app.py`.

It needs `pip install fastapi uvicorn websockets`. Sign in as a customer and ask for a refund. Then
sign in as staff, in a private window, and approve it in the inspector's inbox.
"""

import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from desk import support
from fastapi import Body, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import FileResponse
from starlette.requests import HTTPConnection

from cellkeep import Access, aio

# Your database would have these. Staff belong to no tenant.
TENANTS = {"acme-customer": "acme", "zeta-customer": "zeta", "staff": None}
signed_in: dict[str, str] = {}
webhooks: dict[str, Any] = {}


def user_of(connection: HTTPConnection) -> str | None:
    return signed_in.get(connection.cookies.get("sign_in", ""))


async def authenticate(connection: HTTPConnection, session_id: str | None) -> Access | None:
    if (user := user_of(connection)) == "staff":
        return Access(admin=True, subject=user)
    # No user's name has a colon, so none can pass for the start of another's.
    if user and session_id and session_id.startswith(f"{user}:"):
        return Access(subject=user, agent="support", claims={"tenant": TENANTS[user]})
    return None


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with aio.open_runtime("cellkeep-data", [support]) as runtime:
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
    signed_in.pop(request.cookies.get("sign_in", ""), None)
    signed_in[cookie := secrets.token_urlsafe()] = user
    response.set_cookie("sign_in", cookie, httponly=True, samesite="lax")


@app.get("/me")
def me(request: Request) -> str | None:
    return user_of(request)


@app.post("/webhooks")
def take_webhook(body: dict[str, str], x_secret: Annotated[str, Header()]) -> None:
    """It stands for another service, such as a CRM."""
    if not secrets.compare_digest(x_secret.encode(), os.environ["WEBHOOK_SECRET"].encode()):
        raise HTTPException(403)
    if body["key"] not in webhooks:
        webhooks[body["key"]] = body
        print(f"Webhook: {body['session']} was told {body['text']!r}", flush=True)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(os.environ.get("PORT", 8000))))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    os.environ.setdefault("WEBHOOK_URL", f"{url}/webhooks")
    os.environ.setdefault("WEBHOOK_SECRET", secrets.token_urlsafe())
    print(f"Open {url}/", flush=True)
    # Without the timeout, uvicorn would wait for ever for open streams before it stops.
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])
