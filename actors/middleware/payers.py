"""Who pays under a budget with a key.

A turn that no user started, such as an alarm's, has no caller or claims for the key to read. So a
session remembers who has paid for it, and such a turn goes to them, if there is only one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cellkeep.actors.bridges.user_code import on_the_program_s_loop
from cellkeep.actors.middleware.context import Context
from cellkeep.actors.runtime.interfaces import Kernel
from cellkeep.actors.runtime.session.mailbox import Lane
from cellkeep.store_sqlite.rules.runs import ledger
from cellkeep.store_sqlite.values.errors import CellkeepError, RunFailedError
from cellkeep.store_sqlite.values.identities import checked_subject
from cellkeep.store_sqlite.values.session_ids import ledger_id
from cellkeep.store_sqlite.values.stored import NewInput, StoredRun

Key = Callable[[Any], Any]


async def keepers(
    kernel: Kernel, session_id: str, asker: StoredRun | NewInput, keys: Sequence[Key | None]
) -> list[str]:
    """For each budget's key, the session that keeps its account."""
    ctx, found, labels = Context(kernel, session_id, asker), [], []
    can_ask = not (isinstance(asker, NewInput) and asker.holds_its_session)

    async def remembered(label: str, keeper: str | None) -> list[str]:
        rule = functools.partial(ledger.payers, key=label, new=keeper)
        return await kernel.ask(session_id, rule, Lane.UNBOUNDED, is_small=True) if can_ask else []

    for key in keys:
        if key is None:
            found.append(session_id)
            continue
        labels.append(name := getattr(key, "__qualname__", type(key).__name__))
        label = f"{name} {labels.count(name)}"
        try:
            keeper = ledger_id(await _named_by(key, kernel, ctx))
        except RunFailedError:
            if asker.caller or asker.claims or len(earlier := await remembered(label, None)) != 1:
                raise
            (keeper,) = earlier
        else:
            if isinstance(asker, StoredRun):
                await remembered(label, keeper)
        found.append(keeper)
    return found


async def _named_by(key: Key, kernel: Kernel, ctx: Context) -> str:
    failed = "The key of a Budget did not say who pays."
    if not (ctx.caller or ctx.claims):
        failed += " The turn has no caller or claims, and its session has had no one payer."
    try:
        payer = checked_subject(await on_the_program_s_loop(kernel, key(ctx)))
    except Exception as error:
        why = error if isinstance(error, CellkeepError) else f"It raised {type(error).__name__}."
        raise RunFailedError(f"{failed} {why}", cause="no_payer") from error
    if not payer:
        raise RunFailedError(f"{failed} It gave {payer!r}.", cause="no_payer")
    return payer
