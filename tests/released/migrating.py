"""Open a session's file, and die after so many of SQLite's steps: `migrating.py FILE ID STEPS SYNC`."""

import itertools
import os
import sys
from pathlib import Path

from cellkeep import Limits
from cellkeep.store_sqlite.disk import connections
from cellkeep.store_sqlite.disk.session_file import SessionFile
from cellkeep.store_sqlite.transaction import Environment

path, session_id, last, sync = sys.argv[1:]
steps, connect = itertools.count(), connections.GuardedConnection


def step():
    if next(steps) == int(last):
        os._exit(9)


def connect_and_count(*arguments, **named):
    db = connect(*arguments, **named)
    db.set_progress_handler(step, 1)
    return db


connections.GuardedConnection = connect_and_count
file = SessionFile(
    Path(path), session_id, Environment(Limits(), (), frozenset(), str), sync=sync == "True"
)
file.open()
print(next(steps), flush=True)
os._exit(0)
