"""The messages of one request, and where they stand in the transcript.

Omissions name messages by position. If middleware has dropped messages from the start, or added
some at either end, the rest keep their positions, and what was left out before still applies.
"""

import attrs

from cellkeep.actors.models import omissions
from cellkeep.actors.models.window import size_with_files
from cellkeep.actors.runtime.session.message_cache import Window
from cellkeep.store_sqlite.values.model_calls import Sent
from cellkeep.store_sqlite.values.records import LeftOut, Message
from cellkeep.store_sqlite.values.stored import Omissions


class Shown:
    """`window` and `omissions` are for `messages`, which middleware made of the `usual` ones."""

    def __init__(
        self,
        whole: Window,
        carried: Omissions,
        usual: tuple[Message, ...],
        messages: tuple[Message, ...],
    ) -> None:
        self.window, self.omissions = whole, carried
        self._carried = carried
        self._end = whole.start + len(whole.messages)
        self._stored: dict[str, tuple[int, Message]] | None = None
        self._keeps_positions = True
        if messages is usual:
            return
        stored = self._stored = {m.id: (at, m) for at, m in enumerate(whole.messages, whole.start)}
        known = {at: stored[m.id][0] for at, m in enumerate(messages) if m.id in stored}
        starts = {position - at for at, position in known.items()}
        self._keeps_positions = len(starts) == 1 and min(starts) >= 0
        start = min(starts) if self._keeps_positions else 0
        sizes = tuple(size_with_files(message, whole.file_sizes) for message in messages)
        self.window = Window(start, messages, sizes, whole.file_sizes, whole.bounds, False)
        self.omissions = Omissions(model=carried.model)
        if self._keeps_positions:
            from_first_known = omissions.starting_at(carried, min(known.values()))
            self.omissions = attrs.evolve(from_first_known, messages_before=start)

    def to_carry_over(self, sent: Omissions) -> Omissions:
        if sent is self.omissions or sent == self.omissions or not self._keeps_positions:
            return self._carried
        if sent.messages_before == self.omissions.messages_before:
            # What middleware dropped is its own affair, and it must see that again.
            return attrs.evolve(sent, messages_before=self._carried.messages_before)
        return sent

    def for_the_record(self, sent: Omissions) -> Sent:
        window = self.window
        first = max(window.start, sent.messages_before)
        left_out: tuple[LeftOut, ...] = ()
        if sent.shortened or sent.withheld or sent.reasoning_before or sent is not self.omissions:
            whole = Omissions(model=sent.model, messages_before=self.omissions.messages_before)
            left_out = omissions.difference(window, whole, sent)
        if (stored := self._stored) is None:
            return Sent(((first, self._end),), self._end, left_out)
        messages = window.messages[first - window.start :]
        known = [message for message in messages if message.id in stored]
        spans: list[tuple[int, int]] = []
        for position in dict.fromkeys(stored[message.id][0] for message in known):
            start = spans.pop()[0] if spans and spans[-1][1] == position else position
            spans.append((start, position + 1))
        changed = tuple(message.id for message in known if message != stored[message.id][1])
        return Sent(tuple(spans), self._end, left_out, changed, len(messages) - len(known))
