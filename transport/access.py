"""What a caller may do: as an app or a token states it, and as the gate holds it."""

import math
from collections.abc import Iterable
from typing import Any

import attrs

from cellkeep.store_sqlite.values.errors import ForbiddenError, InvalidRequestError
from cellkeep.store_sqlite.values.identities import checked_claims, checked_subject
from cellkeep.store_sqlite.values.session_ids import is_a_sub_agent_s

SCOPES = ("read", "chat", "approve", "state", "invoke")


@attrs.frozen(kw_only=True)
class Grant:
    """An admin's opens everything. Any other opens only `session_id`, if it has one."""

    is_admin: bool = False
    session_id: str | None = None
    # Empty if it names no agent, and `None` for an admin.
    agent: str | None = ""
    cell: str | None = None
    scopes: frozenset[str] = frozenset()
    subject: str | None = None
    claims: dict[str, Any] | None = None
    expires_at: float = attrs.field(default=math.inf, eq=False)


ADMIN = Grant(is_admin=True, agent=None, scopes=frozenset((*SCOPES, "admin")))


def _as_scopes(given: Iterable[str] | None) -> tuple[str, ...] | None:
    return None if given is None else (given,) if isinstance(given, str) else tuple(given)


@attrs.frozen(kw_only=True)
class Access:
    """What `authenticate` gives a user in the session that it was asked about.

    subject: who the user is. Tools and methods see it as `ctx.caller`.
    agent: the one agent that the user may run.
    cell: the cell whose public methods the user may call.
    scopes: by default "read", with "chat" if there is an agent, and "invoke" if there is a cell.
    claims: JSON that tools, methods and middleware see as `ctx.claims`.
    sub_agents: the user may open this session even if it is a sub-agent's.
    admin: the user may do anything, as with the admin token. Give no agent, cell or scopes.
    """

    subject: str | None = attrs.field(default=None, converter=checked_subject)
    agent: str | None = None
    cell: str | None = None
    scopes: tuple[str, ...] | None = attrs.field(default=None, converter=_as_scopes)
    claims: dict[str, Any] | None = attrs.field(default=None, converter=checked_claims)
    admin: bool = False
    sub_agents: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.admin, bool):
            raise InvalidRequestError(f"admin is True or False, not {self.admin!r:.80}.")
        if self.admin:
            if self.agent or self.cell or self.scopes is not None:
                raise InvalidRequestError(
                    "An admin may do anything. Give no agent, cell or scopes."
                )
            return
        if not (isinstance(self.agent or "", str) and isinstance(self.cell or "", str)):
            raise InvalidRequestError("Give the name of the agent or cell, as text.")
        if not (wanted := self._scopes) or not set(wanted) <= set(SCOPES):
            raise InvalidRequestError(f"The scopes are {', '.join(SCOPES)}; {wanted} will not do.")
        if not (self.agent or self.cell):
            raise InvalidRequestError(
                "Access needs the name of an agent or a cell, whatever its scopes."
            )
        if ("chat" in wanted and not self.agent) or ("invoke" in wanted and not self.cell):
            raise InvalidRequestError("The scope chat needs an agent, and the scope invoke a cell.")

    @property
    def _scopes(self) -> list[str]:
        usual = ["read", *["chat"] * bool(self.agent), *["invoke"] * bool(self.cell)]
        return usual if self.scopes is None else list(self.scopes)


def grant_of(access: Access, session_id: str | None) -> Grant:
    if access.admin:
        return attrs.evolve(ADMIN, subject=access.subject, claims=access.claims)
    # Its id begins as its parent's does, but it may hold what the parent's middleware hides.
    if session_id and is_a_sub_agent_s(session_id) and access.sub_agents is not True:
        message = "This is a sub-agent's session. Only Access(sub_agents=True) opens one."
        raise ForbiddenError(message, cause="sub_agent")
    return Grant(
        session_id=session_id,
        agent=access.agent or "",
        cell=access.cell or None,
        scopes=frozenset(access._scopes),
        subject=access.subject,
        claims=access.claims,
    )
