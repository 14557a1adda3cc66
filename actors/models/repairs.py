"""Promise P11: when a provider refuses the history, what to leave out of the next request.

Each cause has a ladder of ever larger omissions. A request that is refused for the same cause
takes the next rung, and one that is refused for another starts that cause's ladder from where it
stands. Only the omissions of the request that is answered are kept.

A refusal that names no known cause may have nothing to do with the history. So the same request
goes once more before anything is left out. Whole exchanges go only if the turn before got no
answer either, since then the session may be jammed. What is left out so is a guess. Each later
turn sends the whole history first, and goes straight back to the guess if that is refused again.
"""

import itertools
from collections.abc import Iterable, Iterator

import attrs

from cellkeep.actors.models import attachments
from cellkeep.actors.models.omissions import has_reasoning, piece_name, remaining, starting_at
from cellkeep.actors.models.window import text_size
from cellkeep.actors.runtime.session.message_cache import Window
from cellkeep.store_sqlite.values.errors import ModelError
from cellkeep.store_sqlite.values.records import Message
from cellkeep.store_sqlite.values.stored import Omissions

MOST_REPAIRS = 20
# What is kept of a long piece that the model has already seen, and the least of any piece.
_STUB = 2000
_SHORTEST = 200
_FILES_TRIED_SINGLY = 8

_REMEDIES = {
    "context_length": "The latest message and the calls that answer it do not fit, even alone."
    " Send a shorter one, split the task, lower max_tokens, or use a model with a larger context.",
    "request_size": "Even the latest message is more than the server takes. Send a smaller one,"
    " or raise the limit of the server or its proxy.",
    "filtered": "Rephrase the message and send it again.",
    "bad_file": "Leaving out the files did not help. Run `cellkeep check-model`.",
    "stale_reasoning": "Leaving out earlier reasoning did not help. Run `cellkeep check-model`.",
}
_GENERAL_REMEDY = (
    "If it objects to the conversation, send another message, and what it refuses will be left"
    " out. Otherwise check the model's settings with `cellkeep check-model`."
)


def is_about_history(error: ModelError) -> bool:
    return error.cause in _REMEDIES or bool(error.details.get("about_history"))


def may_be_about_history(error: ModelError) -> bool:
    """A server may crash on a message, or quote one that reads like a mistake in the settings."""
    return error.details.get("status") in (400, 422, 500)


@attrs.define
class _Piece:
    name: str
    position: int
    size: int
    # An image or a PDF goes whole or not at all.
    is_whole: bool = False


class Repairs:
    """The repairs of one model call."""

    def __init__(
        self, window: Window, omissions: Omissions, guess: Omissions | None, *, is_retry: bool
    ) -> None:
        self.omissions = omissions
        self.has_guessed = False
        self._guess = guess
        self._window = window
        self._tried = [omissions]
        self._cause: str | None = None
        self._ladder: Iterator[Omissions] = iter(())
        numbered = list(enumerate(window.messages, window.start))
        self._asked = window.exchange_starts
        self._latest = max(self._asked, default=window.start)
        # The provider has accepted all that comes before this.
        answered = [position for position, message in numbered if _was_accepted(message)]
        self._unseen = answered[-1] + 1 if answered else window.start
        self._is_retry = is_retry
        self._never_answered = _never_answered(numbered)

    def after(self, error: ModelError) -> bool:
        """Move `omissions` on to the next thing to try, if there is one."""
        cause = error.cause if is_about_history(error) or error.cause == "refusal" else "unlikely"
        if cause not in (*_REMEDIES, "refusal"):
            self.has_guessed = True
            if self._guess is not None and self._guess not in self._tried:
                self._tried.append(self._guess)
                self.omissions, self._cause = self._guess, None
                return True
        if cause != self._cause:
            self._cause, self._ladder = cause, self._ladder_for(cause, self.omissions)
        untried = next((each for each in self._ladder if each not in self._tried), None)
        if untried is None or len(self._tried) > MOST_REPAIRS:
            return False
        if cause in ("http_error", "stream") and len(self._tried) == 1:
            self._ladder, untried = itertools.chain([untried], self._ladder), self.omissions
        self._tried.append(untried)
        self.omissions = untried
        return True

    def giving_up(self, error: ModelError) -> ModelError:
        if not is_about_history(error):
            return error
        cause = error.cause
        # A word in an error can look like one of these causes by chance.
        if cause in ("bad_file", "stale_reasoning") and len(self._tried) == 1:
            cause = "http_error"
        remedy = _REMEDIES.get(cause or "", _GENERAL_REMEDY)
        made = ModelError(f"{error.message.rstrip('.')}. {remedy}", cause=cause)
        made.__cause__ = error
        return made

    def _ladder_for(self, cause: str | None, start: Omissions) -> Iterator[Omissions]:
        match cause:
            case "context_length" | "request_size":
                return self._smaller(start, by_bytes=cause == "request_size")
            case "bad_file":
                return itertools.chain(self._fewer_files(start), self._in_the_dark(start))
            case "filtered" | "refusal":
                return self._past_a_filter(start)
            case "unlikely":
                return itertools.islice(self._without_the_unanswered(start), 1)
        return self._in_the_dark(start)

    def _smaller(self, omissions: Omissions, by_bytes: bool) -> Iterator[Omissions]:
        """Providers say their limits in many ways, or not at all, so halve until it fits."""
        target = sum(piece.size for piece in self._pieces(omissions, by_bytes))
        for step in itertools.count():
            target //= 2 if step < 3 else 4
            yield (omissions := self._within(target, omissions, by_bytes))
            if target == 0:
                return

    def _within(self, target: int, omissions: Omissions, by_bytes: bool) -> Omissions:
        pieces, shortened = self._pieces(omissions, by_bytes), dict(omissions.shortened)
        total = sum(piece.size for piece in pieces)
        earlier = sum(piece.size for piece in pieces if piece.position < self._latest)

        def cut(piece: _Piece, size: int) -> None:
            nonlocal total, earlier
            shortened[piece.name] = size = 0 if piece.is_whole else size
            total -= piece.size - size
            earlier -= piece.size - size if piece.position < self._latest else 0
            piece.size = size

        def must_give(position: int) -> bool:
            # One huge result must not cost the model its memory of a short conversation.
            return total > target and (position >= self._latest or earlier > target // 4)

        # First the long pieces that are old, then the oldest exchanges, then what is new.
        for piece in pieces:
            is_old = piece.position < self._latest or self._latest < piece.position < self._unseen
            if is_old and piece.size > _STUB and must_give(piece.position):
                cut(piece, _STUB)
        first = start = max(self._window.start, omissions.messages_before)
        for position in (at for at in self._asked if at > start):
            if not must_give(first):
                break
            dropped = sum(piece.size for piece in pieces if first <= piece.position < position)
            total, earlier, first = total - dropped, earlier - dropped, position
        # The user's own question goes whole, or the turn fails.
        new = [
            p for p in pieces if p.position >= self._latest and p.name != piece_name(self._latest)
        ]
        while total > target and (long := [piece for piece in new if piece.size > _SHORTEST]):
            largest = max(long, key=lambda piece: piece.size)
            cut(largest, max(_SHORTEST, largest.size * 3 // 4))
        fitted = attrs.evolve(omissions, shortened=shortened)
        return starting_at(fitted, first) if first > start else fitted

    def _fewer_files(self, omissions: Omissions) -> Iterator[Omissions]:
        files = [piece for piece in self._pieces(omissions) if piece.is_whole and piece.size]
        new = [piece for piece in files if piece.position >= self._unseen]
        for piece in (new or files[::-1])[:_FILES_TRIED_SINGLY]:
            yield _withholding(omissions, [piece])
        yield _withholding(omissions, new)
        yield _withholding(omissions, files)

    def _in_the_dark(self, omissions: Omissions) -> Iterator[Omissions]:
        files = [piece for piece in self._pieces(omissions) if piece.is_whole and piece.size]
        is_jammed = self._is_retry or self._unseen < self._latest
        bare = self._without_reasoning(omissions)
        if self._cause == "stale_reasoning":
            yield bare
        if self._is_retry:
            yield _withholding(omissions, self._unanswered(omissions))
        yield from itertools.islice(self._without_the_unanswered(omissions), 1)
        yield bare
        yield _withholding(bare, [piece for piece in files if piece.position >= self._unseen])
        yield from self._without_the_unanswered(omissions)
        if is_jammed:
            bare = _withholding(bare, [*files, *self._unanswered(omissions)])
            asked = [at for at in self._asked if at >= omissions.messages_before] or [self._latest]
            yield bare
            for position in (asked[len(asked) // 2], asked[len(asked) * 7 // 8], self._latest):
                if position > self._window.start:
                    yield starting_at(bare, position)

    def _past_a_filter(self, omissions: Omissions) -> Iterator[Omissions]:
        """A filter that stopped one message goes on stopping every request that still holds it."""
        yield from self._without_the_unanswered(omissions)
        if sum(self._unseen <= position < self._latest for position in self._asked) >= 2:
            yield starting_at(omissions, self._latest)

    def _without_the_unanswered(self, omissions: Omissions) -> Iterator[Omissions]:
        """The earlier messages since the last answer. Then all that ever went without one."""
        earlier = [piece for piece in self._pieces(omissions) if piece.position < self._latest]
        yield _withholding(omissions, [p for p in earlier if p.position >= self._unseen])
        yield _withholding(omissions, [p for p in earlier if p.position in self._never_answered])

    def _unanswered(self, omissions: Omissions) -> list[_Piece]:
        pieces = self._pieces(omissions)
        return [p for p in pieces if p.position >= self._unseen and p.position != self._latest]

    def _without_reasoning(self, omissions: Omissions) -> Omissions:
        messages = remaining(self._window, omissions)
        last = max((at for at, message in messages if has_reasoning(message)), default=-1)
        return attrs.evolve(omissions, reasoning_before=max(last + 1, omissions.reasoning_before))

    def _pieces(self, omissions: Omissions, by_bytes: bool = False) -> list[_Piece]:
        """What the request holds, oldest first, each at the size at which it is sent."""
        pieces = []
        for position, message in remaining(self._window, omissions):
            pieces.append(_Piece(piece_name(position), position, text_size(message) + 1))
            for index, part in enumerate(message.parts):
                if part.type == "file":
                    size = self._window.file_sizes.get(part.artifact_id or "", 0)
                    weight, is_whole = attachments.weight(part, size), attachments.goes_whole(part)
                    weight = size * 4 // 3 if by_bytes and is_whole and weight else weight
                    pieces.append(_Piece(piece_name(position, index), position, weight, is_whole))
        for piece in pieces:
            limit = 0 if piece.name in omissions.withheld else omissions.shortened.get(piece.name)
            piece.size = piece.size if limit is None else min(piece.size, limit)
        return pieces


def _was_accepted(message: Message) -> bool:
    return message.role == "assistant" and message.finish_reason not in ("filtered", "refusal")


def _never_answered(numbered: list[tuple[int, Message]]) -> set[int]:
    """The positions of the messages that end their exchange with no accepted reply after them."""
    positions, is_answered = set(), False
    for position, message in reversed(numbered):
        is_answered |= _was_accepted(message)
        positions |= set() if is_answered else {position}
        is_answered &= message.role != "user"
    return positions


def _withholding(omissions: Omissions, pieces: Iterable[_Piece]) -> Omissions:
    names = dict.fromkeys([*omissions.withheld, *(piece.name for piece in pieces)])
    return attrs.evolve(omissions, withheld=tuple(names))
