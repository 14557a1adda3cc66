"""Session tokens: signed with the admin token, and good for one session until they expire."""

import hashlib
import hmac
import json
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from cellkeep.store_sqlite.values.errors import (
    InvalidRequestError,
    TooLargeError,
    UnauthorizedError,
)
from cellkeep.store_sqlite.values.session_ids import check_session_id
from cellkeep.transport.access import ADMIN, SCOPES, Access, Grant

_CLAIMS_BYTES = 4096


def create_token(
    admin_token: str,
    session_id: str,
    *,
    agent: str | None = None,
    cell: str | None = None,
    scopes: Iterable[str] | None = None,
    ttl: float = 3600,
    subject: str | None = None,
    claims: Mapping[str, Any] | None = None,
) -> str:
    """Make a token for one session. Tools and methods see `subject` as `ctx.caller`.

    agent: the one agent that its bearer may run.
    cell: the cell whose public methods its bearer may call.
    scopes: by default "read", with "chat" if there is an agent, and "invoke" if there is a cell.
    claims: JSON that tools, methods and middleware see as `ctx.claims`. The bearer can read it,
        but cannot change it.
    """
    import jwt

    access = Access(agent=agent, cell=cell, scopes=scopes, claims=claims)
    if not admin_token.strip():
        raise InvalidRequestError("A token needs the admin token to sign it.")
    if not 0 < ttl < math.inf:
        raise InvalidRequestError("A token needs a positive ttl.")
    check_fits_a_header(access.claims)
    payload: dict[str, Any] = {
        "sid": check_session_id(session_id),
        "agent": agent or "",
        "scope": " ".join(access._scopes),
        "exp": math.ceil(time.time() + ttl),
    }
    if cell:
        payload["cell"] = cell
    if subject is not None:
        payload["sub"] = str(subject)
    if claims is not None:
        payload["claims"] = access.claims
    return jwt.encode(payload, _signing_key(admin_token), "HS256")


def read_token(admin_token: str, token: str) -> Grant:
    import jwt

    if hmac.compare_digest(token.encode(errors="replace"), admin_token.encode()):
        return ADMIN
    try:
        payload = jwt.decode(
            token,
            _signing_key(admin_token),
            ["HS256"],
            options={"require": ["exp", "sid", "agent", "scope"]},
        )
    except jwt.ExpiredSignatureError:
        raise UnauthorizedError("The token has expired. Get a new one.", cause="expired") from None
    except (jwt.PyJWTError, UnicodeError):
        raise UnauthorizedError("The token is not valid for this server.") from None
    return Grant(
        session_id=str(payload["sid"]),
        agent=str(payload["agent"]),
        cell=payload.get("cell"),
        scopes=frozenset(str(payload["scope"]).split()) & frozenset(SCOPES),
        subject=payload.get("sub"),
        claims=payload["claims"] if isinstance(payload.get("claims"), dict) else None,
        expires_at=float(payload["exp"]),
    )


def check_fits_a_header(claims: object) -> None:
    if (size := len(json.dumps(claims))) > _CLAIMS_BYTES:
        raise TooLargeError(
            f"The claims are {size} bytes. A token travels in a header,"
            f" so the limit is {_CLAIMS_BYTES}."
        )


def _signing_key(admin_token: str) -> bytes:
    return hashlib.sha256(admin_token.strip().encode()).digest()
