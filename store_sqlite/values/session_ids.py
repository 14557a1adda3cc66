"""What may name a session, and how a sub-agent's session is named after its parent's.

A family is a session and all the sub-agents' sessions below it. Their ids begin alike.
"""

import hashlib
import re
import zlib

from cellkeep.store_sqlite.values.errors import InvalidRequestError

CHILD_MARK = "~"
FAMILY_LENGTH = 160
# The sessions that keep the accounts of budgets with a key.
LEDGER_PREFIX = "cellkeep-budget:"
_FORBIDDEN_IN_ID = re.compile("[/\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def check_session_id(session_id: object) -> str:
    if (
        not isinstance(session_id, str)
        or not 1 <= len(session_id) <= 200
        or session_id in (".", "..")
        or _FORBIDDEN_IN_ID.search(session_id)
    ):
        raise InvalidRequestError(
            f"{session_id!r:.220} is not a session id. Use 1 to 200 characters,"
            " with no '/' and no control character, other than '.' and '..'."
        )
    return session_id


def family_of(session_id: str) -> str:
    return session_id.partition(CHILD_MARK)[0][:FAMILY_LENGTH]


def slot_of(session_id: str, slots: int) -> int:
    """Processes share sessions out by slots. A family is in one, so it is never split."""
    return zlib.crc32(family_of(session_id).encode()) % slots


def child_id(parent_id: str, call_key: str) -> str:
    return f"{family_of(parent_id)}{CHILD_MARK}{call_key[:20]}"


def ledger_id(key: str) -> str:
    if len(key) > 100 or CHILD_MARK in key or _FORBIDDEN_IN_ID.search(key):
        key = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    return LEDGER_PREFIX + key


def is_child(session_id: str) -> bool:
    return CHILD_MARK in session_id


def is_a_sub_agent_s(session_id: str) -> bool:
    """Users' own ids may have the mark too, but do not end as `child_id` ends one."""
    return bool(re.search(f"{CHILD_MARK}[0-9a-f]{{20}}$", session_id))


def is_alarm_s_run_id(run_id: str) -> bool:
    """Anyone who sees an alarm can work out its run's id, so callers may not use such ids."""
    return bool(re.fullmatch("alarm-[0-9a-f]{20}", run_id))


def digest_of_used_id(session_id: str, id: str) -> str:
    return hashlib.sha256(f"{session_id}/{id}".encode()).hexdigest()[:20]
