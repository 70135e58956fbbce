"""Pairs to rate and the votes on them, in one SQLite file. A call that has returned is on the disk."""

import os
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vqar_reward.data.images import Photo
from vqar_reward.data.tables import Row
from vqar_reward.errors import InputError
from vqar_reward.text.words import normalise

FORMAT_VERSION = 2  # It added the table `study`. A file of version 1 gets that when it is next served.
SUFFIX = ".sqlite"
VOTES = ("yes", "no", "skip")
VOTES_PER_PAIR = 3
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
PRAGMA user_version = 1;
COMMIT;
"""
_STUDY = "CREATE TABLE IF NOT EXISTS study (votes_per_pair INTEGER NOT NULL, needs_token INTEGER NOT NULL)"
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
       (SELECT count(*) * :wanted FROM pairs),
       EXISTS (SELECT 1 FROM pairs WHERE NOT EXISTS (SELECT 1 FROM tickets WHERE pair = pairs.id AND rater = :rater)
               AND (SELECT count(vote) FROM tickets WHERE pair = pairs.id) < :wanted)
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
    more_may_come: int  # whether a pair that this rater has not met still needs a vote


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

    def open_study(self, votes_per_pair: int | None, has_token: bool) -> int:
        """Record how the file is served, and return its votes for each pair: as given, or else as before."""
        with self._transaction() as db:
            db.execute(_STUDY)
            before, needs_token = db.execute("SELECT * FROM study").fetchone() or (VOTES_PER_PAIR, False)
            if needs_token and not has_token:
                raise InputError(f"{self._path} was served with a token. Pass --token, or set VQAR_REWARD_TOKEN.")
            db.execute("DELETE FROM study")
            db.execute("INSERT INTO study VALUES (?, ?)", (votes_per_pair or before, has_token))
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        return votes_per_pair or before

    def add(self, pairs: Iterable[Pair]) -> None:
        """A pair that is there, under any name or spelling, keeps its votes and takes its new place in the queue."""
        content = cache(lambda image: Photo(image).key if image.is_file() else image)
        with self._transaction() as db:
            rows = db.execute("SELECT id, image, caption FROM pairs")
            known = {(content(self._located(name)), normalise(text)): id_ for id_, name, text in rows}
            for image, caption, source, place in pairs:
                if (key := (content(image), normalise(caption))) in known:
                    db.execute("UPDATE pairs SET place = ? WHERE id = ?", (place, known[key]))
                    continue
                name = Path(os.path.relpath(image, self._path.parent)).as_posix()
                known[key] = db.execute(
                    "INSERT INTO pairs VALUES (NULL, ?, ?, ?, ?)", (name, caption, source, place)
                ).lastrowid

    def turn(self, rater: str, votes_per_pair: int) -> Turn:
        """The rater's unanswered pair, or else the first that still needs a vote and that they have not seen."""
        values = {"rater": rater, "wanted": votes_per_pair, "now": time.time(), "hold": HOLD_SECONDS}
        with self._transaction() as db:
            if not db.execute(_OPEN, values).fetchone():
                db.execute(_ISSUE, values | {"ticket": _new_ticket()})
            ticket, caption = db.execute(_OPEN, values).fetchone() or (None, None)
            (last_ticket,) = db.execute(_LAST, values).fetchone() or (None,)
            return Turn(ticket, caption, last_ticket, *map(int, db.execute(_PROGRESS, values).fetchone()))

    def vote(self, ticket: str, vote: str) -> bool:
        """Whether the ticket now holds this vote. One that was already used keeps its first."""
        with self._transaction() as db:
            db.execute("UPDATE tickets SET vote = ? WHERE ticket = ? AND vote IS NULL", (vote, ticket))
            return db.execute("SELECT vote FROM tickets WHERE ticket = ?", [ticket]).fetchone() == (vote,)

    def undo(self, ticket: str) -> bool:
        """Take back a rater's last answer, and no earlier one. A new ticket disarms late copies of requests."""
        with self._transaction() as db:
            (rater,) = db.execute("SELECT rater FROM tickets WHERE ticket = ?", [ticket]).fetchone() or (None,)
            if is_last := db.execute(_LAST, {"rater": rater}).fetchone() == (ticket,):
                renewed = _new_ticket(), time.time(), ticket
                db.execute("UPDATE tickets SET vote = NULL, ticket = ?, issued = ? WHERE ticket = ?", renewed)
            return is_last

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


def rater_name(typed: str) -> str:
    return " ".join(typed.casefold().split())


def _new_ticket() -> str:
    return secrets.token_urlsafe(16)
