"""Bare sqlite3: the rows of a cellkeep turn in four synced commits, a thread for each session."""

import concurrent.futures
import contextlib
import os
import sqlite3
import time

from workload import DELTAS, QUESTION, REPLY, RESULT, arguments, report

SCHEMA = """
PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
BEGIN;
CREATE TABLE session (seq); INSERT INTO session VALUES (0);
CREATE TABLE events (seq INTEGER PRIMARY KEY, body);
CREATE TABLE messages (position INTEGER PRIMARY KEY, id, seq);
CREATE TABLE checkpoints (id INTEGER PRIMARY KEY, run_id, message_count);
CREATE TABLE runs (id UNIQUE, body);
COMMIT;
"""
ENVELOPE = "e" * 180


def turn(db, run_id):
    for number, text in enumerate((QUESTION, REPLY, RESULT, REPLY)):
        db.execute("BEGIN")
        seq = db.execute("INSERT INTO events (body) VALUES (?)", (ENVELOPE + text,)).lastrowid
        db.execute("INSERT INTO messages (id, seq) VALUES (?, ?)", (run_id, seq))
        if number in (0, 3):
            db.execute("INSERT INTO events (body) VALUES (?)", (ENVELOPE,))
        if number != 1:
            db.execute(
                "INSERT INTO checkpoints (run_id, message_count) VALUES (?, ?)", (run_id, seq)
            )
        if number != 2:
            db.execute(
                "INSERT INTO runs VALUES (?1, ?2) ON CONFLICT DO UPDATE SET body = ?2",
                (run_id, ENVELOPE + str(seq)),
            )
        db.execute("UPDATE session SET seq = ?", (seq,))
        db.execute("COMMIT")


def converse(lane):
    opened = []
    for number in range(in_a_row):
        db = sqlite3.connect(
            f"{folder}/{lane}-{number}", isolation_level=None, check_same_thread=False
        )
        db.executescript(SCHEMA)
        for _ in range(turns):
            turn(db, os.urandom(8).hex())
        opened.append(db)
    return opened


folder, at_once, in_a_row, turns = arguments()
began, stored = time.perf_counter(), 0
with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
    databases = [db for opened in threads.map(converse, range(at_once)) for db in opened]
seconds = time.perf_counter() - began
for db in databases:
    with contextlib.closing(db):
        stored += db.execute("SELECT count(*) FROM messages").fetchone()[0]
# It streams nothing; that is what makes it a floor.
report(seconds, 2 * DELTAS * stored // 4, stored)
