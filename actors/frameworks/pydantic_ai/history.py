"""An agent's messages to and from JSON, doing the work only for those that are new or changed."""

import operator

import msgspec
import pydantic_ai as ai

_ADAPTER = ai.ModelMessagesTypeAdapter


class History:
    """It keeps its own copy of each message, since the agent's hooks may change theirs in place."""

    def __init__(self, data: bytes = b"[]") -> None:
        self._texts = _texts_in(data)
        self._copies: list[ai.ModelMessage] = []
        # Those of the last run's messages that equal their copies. The next run may have them.
        self._unchanged: list[ai.ModelMessage] = []

    def messages(self) -> list[ai.ModelMessage]:
        self._copies += self._read_from(len(self._copies))
        return self._unchanged + self._read_from(len(self._unchanged))

    def dump(self, messages: list[ai.ModelMessage]) -> bytes:
        same = [*map(operator.eq, messages, self._copies), False].index(False)
        self._texts[same:] = _texts_in(_ADAPTER.dump_json(messages[same:]))
        self._copies, self._unchanged = self._copies[:same], messages[:same]
        return _joined(self._texts)

    def _read_from(self, start: int) -> list[ai.ModelMessage]:
        return _ADAPTER.validate_json(_joined(self._texts[start:]))


def _texts_in(data: bytes) -> list[bytes]:
    return [bytes(text) for text in msgspec.json.decode(data, type=list[msgspec.Raw])]


def _joined(texts: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(texts)
