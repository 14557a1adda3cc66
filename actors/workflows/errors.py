"""Errors in the journal."""

from collections.abc import Callable, Container, Iterable
from typing import Any

from cellkeep.store_sqlite.disk import older_journals
from cellkeep.store_sqlite.values.errors import CellkeepError, describe
from cellkeep.store_sqlite.values.limits import Limits
from cellkeep.store_sqlite.values.user import user_values


def dump(raised: BaseException, name: str, limits: Limits) -> tuple[list[Any], Exception]:
    """Its record, and the copy that a replay will get."""
    what = f"The error that {name!r} raised ({describe(raised):.1000})"
    try:
        stored, error = user_values.dump(raised, what, limits)
    except CellkeepError as refusal:
        stored, error = user_values.dump(type(refusal)(refusal.message), what, limits)
    for original, copy in zip(chain_of(raised).values(), chain_of(error).values(), strict=False):
        copy.__traceback__ = original.__traceback__
    kind, _, text = describe(raised)[:10_000].partition(": ")
    return [kind, text, stored], error


def load(record: list[Any], name: str, near: Callable[[], Iterable[Any]] = tuple) -> Exception:
    if isinstance(record[0], list):
        return older_journals.error_from(*record, near=near)
    error: Exception = user_values.load(record[2], f"The error that {name!r} raised", near)
    return error


def chain_of(error: BaseException, ends: Container[int] = ()) -> dict[int, BaseException]:
    """By their ids: `error` and all that led to it, but nothing behind those that `ends` has."""
    chain, unvisited = {id(error): error}, [error]
    for each in unvisited:
        inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for link in () if id(each) in ends else (each.__cause__, each.__context__, *inner):
            if link is not None and id(link) not in chain:
                chain[id(link)] = link
                unvisited.append(link)
    return chain
