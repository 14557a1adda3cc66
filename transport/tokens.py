"""Session tokens: signed with the admin token, and good for one session until they expire."""

import hashlib
import hmac
import json
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import (
    InvalidRequestError,
    TooLargeError,
    UnauthorizedError,
)
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.session_ids import check_session_id

SCOPES = ("read", "chat", "approve", "state", "invoke")
_CLAIMS_BYTES = 4096


@attrs.frozen(kw_only=True)
class Grant:
    """What a token opens. With no `session_id` it opens everything."""

    session_id: str | None = None
    # Empty if a session token names no agent.
    agent: str | None = None
    cell: str | None = None
    scopes: frozenset[str] = frozenset((*SCOPES, "admin"))
    subject: str | None = None
    claims: dict[str, Any] | None = None
    expires_at: float = math.inf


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

    if scopes is None:
        scopes = ["read", *["chat"] * bool(agent), *["invoke"] * bool(cell)]
    wanted = [scopes] if isinstance(scopes, str) else list(scopes)
    if not wanted or not set(wanted) <= set(SCOPES):
        raise InvalidRequestError(f"The scopes are {', '.join(SCOPES)}; {wanted} will not do.")
    for is_given, what in (
        (admin_token.strip(), "the admin token to sign it"),
        (agent or cell, "the name of an agent or a cell, whatever its scopes"),
        (0 < ttl < math.inf, "a positive ttl"),
    ):
        if not is_given:
            raise InvalidRequestError(f"A token needs {what}.")
    if not (isinstance(agent or "", str) and isinstance(cell or "", str)):
        raise InvalidRequestError("A token takes the name of its agent or cell, as text.")
    if ("chat" in wanted and not agent) or ("invoke" in wanted and not cell):
        raise InvalidRequestError("The scope chat needs an agent, and the scope invoke a cell.")
    payload: dict[str, Any] = {
        "sid": check_session_id(session_id),
        "agent": agent or "",
        "scope": " ".join(wanted),
        "exp": math.ceil(time.time() + ttl),
    }
    if cell:
        payload["cell"] = cell
    if subject is not None:
        payload["sub"] = str(subject)
    if claims is not None:
        payload["claims"] = _checked_claims(claims)
    return jwt.encode(payload, _signing_key(admin_token), "HS256")


def read_token(admin_token: str, token: str) -> Grant:
    import jwt

    if hmac.compare_digest(token.encode(errors="replace"), admin_token.encode()):
        return Grant()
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


def _checked_claims(claims: object) -> Any:
    if not isinstance(claims, Mapping):
        raise InvalidRequestError(
            f'claims takes a dict such as {{"role": "staff"}}, not {claims!r:.80}.'
        )
    checked = codec.checked(dict(claims), "The claims", Limits().json_depth)
    if (size := len(json.dumps(checked))) > _CLAIMS_BYTES:
        raise TooLargeError(
            f"The claims are {size} bytes. A token travels in a header,"
            f" so the limit is {_CLAIMS_BYTES}."
        )
    return checked


def _signing_key(admin_token: str) -> bytes:
    return hashlib.sha256(admin_token.strip().encode()).digest()
