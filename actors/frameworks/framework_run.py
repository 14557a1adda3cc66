"""One run of a framework's loop, from reading the session to the commit that ends the run."""

import abc
import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import attrs

from cellkeep.actors.awaiting import resolved
from cellkeep.actors.background import open_background
from cellkeep.actors.bridges import user_code
from cellkeep.actors.bridges.way_back import WayBack
from cellkeep.actors.frameworks.deps import DepsChanges, has_changes
from cellkeep.actors.frameworks.history_rows import RowMaker
from cellkeep.actors.frameworks.link import Link
from cellkeep.actors.frameworks.mirror import Mirror, Said
from cellkeep.actors.frameworks.past import Past, origin_of
from cellkeep.actors.frameworks.questions import Questions
from cellkeep.actors.frameworks.turn_context import TurnContext
from cellkeep.actors.runtime.session.port import Port
from cellkeep.actors.tools.tool import OnCrash
from cellkeep.store_sqlite.rules.runs import mirroring
from cellkeep.store_sqlite.rules.transcript import framework_history, message_log
from cellkeep.store_sqlite.transaction import Transaction
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import InvalidRequestError, RunFailedError, describe
from cellkeep.store_sqlite.values.limits import checked_for_storing
from cellkeep.store_sqlite.values.records import Message

# The history that goes with a longer one is read in a thread.
_SHORT_TRANSCRIPT = 100


@attrs.frozen
class CrashPolicy:
    given: OnCrash | Mapping[str, OnCrash]

    def __attrs_post_init__(self) -> None:
        each = self.given.values() if isinstance(self.given, Mapping) else [self.given]
        if any(policy not in ("report", "rerun") for policy in each):
            raise InvalidRequestError(
                "on_crash is 'report', 'rerun', or a dict from tools' names to one of those, not"
                f" {self.given!r}."
            )

    def reruns(self, tool: str) -> bool:
        return (self.given.get(tool) if isinstance(self.given, Mapping) else self.given) == "rerun"


@attrs.define
class Made:
    """`deps` or `context`, as the user gave it. `last` is what it made for the latest run."""

    name: str
    given: Any
    last: Any = None


@attrs.frozen
class Finished:
    """`output` is JSON, or `None` if the last reply says it all."""

    output: Any


class FrameworkRun(abc.ABC):
    """Subclasses fill in the abstract methods. Each run has an instance of its own."""

    link: Link
    past: Past
    row_maker: RowMaker
    mirror: Mirror
    questions: Questions
    deps: DepsChanges

    def __init__(self, port: Port) -> None:
        self.port = port
        self._first_state, self._way_back = port.view.state, WayBack()

    @abc.abstractmethod
    def read(self, tx: Transaction, unfinished: mirroring.Unfinished) -> int:
        """Read what the framework saved, and give the position of the first message to load."""

    @abc.abstractmethod
    async def work(self) -> Finished | None:
        """Run the loop, on asyncio. `None` means that it waits for answers to `questions`."""

    @abc.abstractmethod
    def refusal(self, unanswered: list[str]) -> framework_history.Row | None:
        """The run has failed. If its newest messages are to blame, a row that says so.

        Later turns leave those out, or each would fail in the same way. `unanswered` are the ids
        of the messages since a model last replied.
        """

    async def drive(self) -> None:
        port = self.port
        is_short = port.view.head.message_count <= _SHORT_TRANSCRIPT
        await (port.commit if is_short else port.commit_large)(self._take_up)
        await self.past.load(port)
        self.link = Link(port)
        self.mirror = Mirror(self.link, self.past)
        self.questions = Questions(self.link, self.mirror, self.past)
        self.deps = DepsChanges(port, {})
        self.mirror.release_held()
        async with open_background() as nursery:
            nursery.start_soon(self.link.serve)
            await user_code.on_asyncio(port.kernel, self._work_to_the_end)

    async def made_for_the_turn(self, made: Made) -> Any:
        """The user's `deps` or `context`: a value, or a function that makes one."""
        given, port = made.given, self.port
        if not (inspect.isroutine(given) or isinstance(given, functools.partial)):
            return given
        value = await resolved(given(turn := TurnContext(port, self._first_state, self._way_back)))
        others, made.last = [made.last, port.kernel.services.deps], value
        if has_changes(self.past.records):  # Only a second making shows for sure what is shared.
            others.append(await resolved(given(turn)))
        package = str(getattr(given, "func", given).__module__).partition(".")[0]
        self.deps = DepsChanges(port, self.past.records, made.name, value, others, package)
        return value

    def _take_up(self, tx: Transaction, run_id: str) -> None:
        unfinished = mirroring.take_up(tx, run_id)
        first = max(self.read(tx, unfinished), message_log.first_position(tx))
        self.past = Past(unfinished, first, message_log.between(tx, first, tx.head.message_count))
        self.row_maker = RowMaker(framework_history.next_number(tx))
        earlier = [message for message in self.past.messages if message.run_id != run_id]
        if self.port.run.continues is None and earlier:
            # The turn before may have failed or been stopped. A rewind to here keeps what it saved.
            framework_history.end_turn(tx, first + len(earlier))

    async def _work_to_the_end(self) -> None:
        try:
            if (finished := await self.work()) is not None:
                limits = self.port.kernel.limits
                finished = Finished(checked_for_storing(finished.output, "The output", limits))
        except Exception:
            # What the loop finished before it failed must not be done again by a retry.
            await self.link.call(self._keep_what_is_done)
            raise
        await self.link.call(functools.partial(self._end, finished))

    async def _keep_what_is_done(self) -> None:
        self.mirror.close()
        await self.link.commit()
        if (row := self.refusal(await self.port.read(self._unanswered))) is not None:
            self.link.stage_rows([row])
            await self.link.commit(framework_history.end_turn)

    def _unanswered(self, tx: Transaction) -> list[str]:
        latest = reversed(message_log.between(tx, self.past.first, tx.head.message_count))
        return [each.id for each in itertools.takewhile(lambda m: not _is_a_reply(m), latest)]

    async def _end(self, finished: Finished | None) -> None:
        mirror = self.mirror
        mirror.close()
        if finished is None:
            self.questions.ask()
            await self.link.commit(mirroring.suspend)
            return
        output = finished.output
        self._add_a_reply_if_there_is_none(output)
        await self.link.commit(lambda tx: mirroring.complete(tx, output))

    def _add_a_reply_if_there_is_none(self, output: Any) -> None:
        """Front ends show only messages. And what a turn saved needs one, to have its place."""
        last = self.past.messages[-1:]
        if not self.mirror.has_spoken and not any(m.role == "assistant" for m in last):
            text = output if isinstance(output, str) else codec.to_text(output)
            self.mirror.say(Said(key=self.port.run.id, text="" if output is None else text))


def _is_a_reply(message: Message) -> bool:
    origin = origin_of(message)
    return message.role == "assistant" and not (origin and origin.is_question)


def unstorable(what: str, error: Exception, advice: str) -> RunFailedError:
    said = f"{what} cannot be stored ({describe(error):.300}). {advice}"
    return RunFailedError(said, cause="unstorable_state")
