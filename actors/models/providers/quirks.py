"""Servers that speak one protocol differ in what they demand. Their refusals say how."""

import re
from collections.abc import Awaitable, Callable, Mapping

from cellkeep.actors.models.model import ModelRequest, Reply
from cellkeep.store_sqlite.values.errors import ModelError

Quirks = frozenset[str]


class Dialect:
    """The quirks of one endpoint: changes of form that it needs, and that lose no message.

    They are learned, because an address or a model's name does not say what is behind a gateway.
    `complaints` gives the words by which a server asks for each quirk.
    """

    def __init__(self, complaints: Mapping[str, str]) -> None:
        self.quirks: Quirks = frozenset()
        self._complaints = complaints

    async def ask(
        self, request: ModelRequest, reply: Reply, attempt: Callable[[Quirks], Awaitable[None]]
    ) -> None:
        quirks = self.quirks
        while True:
            try:
                await attempt(quirks)
                break
            except ModelError as error:
                asked_for = self._asked_for(error) if "status" in error.details else frozenset()
                is_vague = error.cause == "http_error" and error.details.get("about_history")
                if is_vague and request.output_schema and asked_for <= quirks:
                    asked_for = frozenset({"no output schema"})
                if asked_for <= quirks:
                    raise
            quirks |= asked_for
            reply._take_back()
        # Only now, so that one session's odd error cannot change the requests of the others.
        self.quirks |= quirks

    def _asked_for(self, error: ModelError) -> Quirks:
        complaints = self._complaints.items()
        return frozenset(q for q, words in complaints if re.search(words, error.message, re.I))
