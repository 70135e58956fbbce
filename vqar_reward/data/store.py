"""Pairs to rate and the votes on them, in one SQLite file. A call that has returned is on the disk."""

import os
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from vqar_reward.data.tables import Row
from vqar_reward.errors import InputError

FORMAT_VERSION = 1
SUFFIX = ".sqlite"
VOTES = ("yes", "no", "skip")
HOLD_SECONDS = 300  # After this, a pair that a rater has left unanswered may go to another.

_SCHEMA = f"""
BEGIN;
CREATE TABLE pairs (
    id INTEGER PRIMARY KEY,
    image TEXT NOT NULL,  -- relative to this file's folder
    caption TEXT NOT NULL,
    source TEXT NOT NULL,
    place REAL NOT NULL,  -- in the queue, lowest first
    UNIQUE (image, caption)
);
CREATE INDEX queue ON pairs (place);
CREATE TABLE tickets (
    id INTEGER PRIMARY KEY,
    ticket TEXT NOT NULL UNIQUE,
    pair INTEGER NOT NULL REFERENCES pairs,
    rater TEXT NOT NULL,
    issued REAL NOT NULL,
    vote TEXT CHECK (vote IN {VOTES}),
    UNIQUE (pair, rater)
);
CREATE INDEX by_rater ON tickets (rater);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_ISSUE = """
INSERT INTO tickets (ticket, pair, rater, issued)
SELECT :ticket, id, :rater, :now FROM pairs
WHERE NOT EXISTS (SELECT 1 FROM tickets WHERE pair = pairs.id AND rater = :rater)
  AND (SELECT count(*) FROM tickets WHERE pair = pairs.id AND (vote NOT NULL OR issued > :now - :hold)) < :wanted
ORDER BY place LIMIT 1
"""
_OPEN = """
SELECT ticket, caption FROM tickets JOIN pairs ON pair = pairs.id
WHERE rater = :rater AND vote IS NULL ORDER BY tickets.id LIMIT 1
"""
_LAST = "SELECT ticket FROM tickets WHERE rater = :rater AND vote NOT NULL ORDER BY id DESC LIMIT 1"
_PROGRESS = """
SELECT (SELECT count(vote) FROM tickets WHERE rater = :rater),
       (SELECT total(counted) FROM (SELECT min(count(vote), :wanted) AS counted FROM tickets GROUP BY pair)),
       (SELECT count(*) * :wanted FROM pairs)
"""


class Pair(NamedTuple):
    image: Path
    caption: str
    source: str
    place: float


class Turn(NamedTuple):
    """What one rater's page shows. A ticket stands for one rater and one pair, and is good for one answer."""

    ticket: str | None  # None when nothing is left for this rater
    caption: str | None
    last_ticket: str | None  # of the answer that undo would take back
    own_votes: int
    all_votes: int
    wanted_votes: int


class Store:
    """Each call is a transaction on its own connection, so threads and processes can share a file."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self._path = path.resolve()
        if not (create or path.is_file()):
            raise InputError(f"There are no votes at {path}. Check the path.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._connection() as db:
            if create and not db.execute("SELECT 1 FROM sqlite_schema").fetchone():
                db.executescript(_SCHEMA)
            (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}, which is newer than this package. Upgrade vqar-reward.")
        if version == 0:
            raise InputError(f"{path} was not written by `vqar-reward rate`. Name another file.")

    def add(self, pairs: Iterable[Pair]) -> None:
        """A pair that is already there keeps its votes and takes its new place in the queue."""
        rows = [(Path(os.path.relpath(image, self._path.parent)).as_posix(), *rest) for image, *rest in pairs]
        with self._transaction() as db:
            db.executemany(
                "INSERT INTO pairs VALUES (NULL, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET place = excluded.place", rows
            )

    def turn(self, rater: str, votes_per_pair: int) -> Turn:
        """The rater's unanswered pair, or else the first that still needs a vote and that they have not seen."""
        values = {"rater": rater, "wanted": votes_per_pair, "now": time.time(), "hold": HOLD_SECONDS}
        with self._transaction() as db:
            if not db.execute(_OPEN, values).fetchone():
                db.execute(_ISSUE, values | {"ticket": _new_ticket()})
            ticket, caption = db.execute(_OPEN, values).fetchone() or (None, None)
            (last_ticket,) = db.execute(_LAST, values).fetchone() or (None,)
            return Turn(ticket, caption, last_ticket, *map(int, db.execute(_PROGRESS, values).fetchone()))

    def vote(self, ticket: str, vote: str) -> None:
        with self._transaction() as db:
            db.execute("UPDATE tickets SET vote = ? WHERE ticket = ? AND vote IS NULL", (vote, ticket))

    def undo(self, ticket: str) -> None:
        """The pair gets a new ticket, so that a late copy of the vote, or of this request, changes nothing."""
        with self._transaction() as db:
            db.execute(
                "UPDATE tickets SET vote = NULL, ticket = ?, issued = ? WHERE ticket = ? AND vote NOT NULL",
                (_new_ticket(), time.time(), ticket),
            )

    def photo(self, ticket: str) -> Path | None:
        with self._connection() as db:
            found = db.execute("SELECT image FROM tickets JOIN pairs ON pair = pairs.id WHERE ticket = ?", [ticket])
            return next((self._located(image) for (image,) in found), None)

    def votes(self) -> list[Row]:
        """One row for each answer, with the photo's whole path."""
        with self._connection() as db:
            found = db.execute(
                "SELECT image, caption, source, rater, vote FROM tickets JOIN pairs ON pair = pairs.id "
                "WHERE vote NOT NULL ORDER BY tickets.id"
            )
            columns = [column for column, *_ in found.description]
            return [dict(zip(columns, (str(self._located(image)), *rest), strict=True)) for image, *rest in found]

    def _located(self, image: str) -> Path:
        return Path(os.path.normpath(self._path.parent / image))

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as db:
                yield db
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot use {self._path}: {error}. Check the file and the disk.") from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db


def _new_ticket() -> str:
    return secrets.token_urlsafe(16)
