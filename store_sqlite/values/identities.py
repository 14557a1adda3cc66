"""Who a back end says that its user is."""

import uuid
from collections.abc import Mapping
from typing import Any

from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError
from cellkeep.store_sqlite.values.limits import Limits


def checked_subject(given: object) -> str | None:
    """The text of a user object could be the same for every user, or differ each time."""
    if isinstance(given, bool) or not isinstance(given, str | int | uuid.UUID | None):
        raise InvalidRequestError(f"Name the user by an id, not by a {type(given).__name__}.")
    return None if given is None else codec.repair(str(given))


def checked_claims(claims: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if claims is None:
        return None
    if not isinstance(claims, Mapping):
        raise InvalidRequestError(
            f'claims takes a dict such as {{"role": "staff"}}, not {claims!r:.80}.'
        )
    return dict(codec.checked(dict(claims), "The claims", Limits().json_depth))
