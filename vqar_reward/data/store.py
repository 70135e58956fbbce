"""Pairs to rate and the answers on them, in one SQLite file. A call that has returned is on the disk."""

import math
import os
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from vqar_reward.data import routes
from vqar_reward.data.images import Photo
from vqar_reward.data.tables import Row
from vqar_reward.errors import InputError
from vqar_reward.text.words import normalise

# The second added the table `study`, and the third tasks, the address and the token's hash.
# The fourth added `taken_back` and `review_reason`.
FORMAT_VERSION = 4
SUFFIX = ".sqlite"
HOLD_SECONDS = 300  # After this, a pair that a rater has left unanswered may go to another.

Task = Literal["votes", "claims", "pairs"]

_SCHEMA = """
CREATE TABLE pairs (
    id INTEGER PRIMARY KEY,
    image TEXT NOT NULL,  -- relative to this file's folder
    caption TEXT NOT NULL,
    source TEXT NOT NULL,
    place REAL NOT NULL,  -- in the queue, lowest first
    rival TEXT NOT NULL,
    rival_source TEXT NOT NULL,
    review_reason TEXT NOT NULL,  -- empty for a pair of a random sample
    UNIQUE (image, caption, rival)
);
CREATE INDEX queue ON pairs (place);
CREATE TABLE tickets (
    id INTEGER PRIMARY KEY,
    ticket TEXT NOT NULL UNIQUE,
    pair INTEGER NOT NULL REFERENCES pairs,
    rater TEXT NOT NULL,
    issued REAL NOT NULL,
    vote TEXT,  -- skip, or by task: yes or no, the false words' spans in JSON, or caption, rival or tie
    taken_back TEXT,  -- the last vote that was undone
    UNIQUE (pair, rater)
);
CREATE INDEX by_rater ON tickets (rater)
"""
# By the version that they bring. Files before the third hold yes and no alone, so their narrower constraints can stay.
_UPGRADES = [
    (3, "ALTER TABLE pairs ADD rival TEXT NOT NULL DEFAULT ''"),
    (3, "ALTER TABLE pairs ADD rival_source TEXT NOT NULL DEFAULT ''"),
    (4, "ALTER TABLE tickets ADD taken_back TEXT"),
    (4, "ALTER TABLE pairs ADD review_reason TEXT NOT NULL DEFAULT ''"),
]
_VOTES = "(SELECT count(vote) FROM tickets AS cast_ WHERE cast_.pair = tickets.pair)"
_TAKEN = "(SELECT count(*) FROM tickets AS held WHERE held.pair = {} AND (vote NOT NULL OR issued > :now - :hold))"
_WITHDRAW = f"""
DELETE FROM tickets WHERE rater = :rater AND vote IS NULL AND taken_back IS NULL
  AND ({_VOTES} >= :wanted OR issued <= :now - :hold AND {_TAKEN.format("tickets.pair")} >= :wanted)
"""
_RENEW = "UPDATE tickets SET issued = :now WHERE rater = :rater AND vote IS NULL"
_ISSUE = f"""
INSERT INTO tickets (ticket, pair, rater, issued)
SELECT :ticket, id, :rater, :now FROM pairs
WHERE NOT EXISTS (SELECT 1 FROM tickets WHERE pair = pairs.id AND rater = :rater)
  AND {_TAKEN.format("pairs.id")} < :wanted
ORDER BY place LIMIT 1
"""
_VOTE = f"""
UPDATE tickets SET vote = :vote
WHERE ticket = :ticket AND vote IS NULL AND ({_VOTES} < :wanted OR taken_back NOT NULL)
"""
_UNDO = "UPDATE tickets SET taken_back = vote, vote = NULL, ticket = ?, issued = ? WHERE ticket = ?"
_TICKETS = "SELECT {}, pairs.* FROM tickets JOIN pairs ON pair = pairs.id WHERE {} ORDER BY tickets.id"
_LAST = "SELECT ticket FROM tickets WHERE rater = :rater AND vote NOT NULL ORDER BY id DESC LIMIT 1"
_UNANSWERED = "SELECT * FROM pairs WHERE id NOT IN (SELECT pair FROM tickets WHERE vote NOT NULL)"
_PROGRESS = """
SELECT (SELECT count(vote) FROM tickets WHERE rater = :rater),
       (SELECT total(counted) FROM (SELECT min(count(vote), :wanted) AS counted FROM tickets GROUP BY pair)),
       (SELECT count(*) * :wanted FROM pairs),
       EXISTS (SELECT 1 FROM pairs WHERE NOT EXISTS (SELECT 1 FROM tickets WHERE pair = pairs.id AND rater = :rater)
               AND (SELECT count(vote) FROM tickets WHERE pair = pairs.id) < :wanted)
"""


class Study(NamedTuple):
    """How a file is served. An older file knows only the first fields, or none."""

    votes_per_pair: int = 3
    needs_token: bool = False
    task: Task = "votes"
    host: str = "127.0.0.1"
    port: int = 8000
    token_hash: str = ""


class Pair(NamedTuple):
    image: Path
    caption: str  # as it was written
    source: str
    place: float
    rival: str = ""  # the other caption, where raters choose between two
    rival_source: str = ""
    review_reason: str = routes.NO_REASON


class Ticket(NamedTuple):
    """It stands for one rater and one pair, and is good for one answer."""

    name: str
    rater: str
    vote: str | None
    taken_back: str | None  # the last vote that was undone
    pair: Pair


class Turn(NamedTuple):
    """What one rater's page shows."""

    ticket: str | None  # None when nothing is left for this rater
    caption: str | None
    last_ticket: str | None  # of the answer that undo would take back
    own_votes: int
    all_votes: int
    wanted_votes: int
    more_may_come: int  # whether a pair that this rater has not met still needs a vote


class Store:
    """Each call is a transaction on its own connection, so threads and processes can share a file.

    Only `add` creates the file, or brings an older one up to date.
    """

    def __init__(self, path: Path, create: bool = False) -> None:
        self.path = path.resolve()
        if self.is_new:
            if not create:
                raise InputError(f"There are no votes at {path}. Check the path.")
            return
        with self._connection() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}, which is newer than this package. Upgrade vqar-reward.")
        if version == 0:
            raise InputError(f"{path} was not written by `vqar-reward rate`. Name another file.")

    @property
    def is_new(self) -> bool:
        return not (self.path.is_file() and self.path.stat().st_size)

    def study(self) -> Study:
        if self.is_new:
            return Study()
        with self._connection() as db:
            has_table = db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'study'").fetchone()
            return Study(*db.execute("SELECT * FROM study").fetchone()) if has_table else Study()

    def add(self, pairs: Iterable[Pair], study: Study | None = None) -> None:
        """Save both or neither. A pair that is there, under any name, keeps its votes and takes its new place."""
        study = study or self.study()
        content = cache(content_of)

        def identity(pair: Pair) -> tuple[str, frozenset[str]]:
            return content(pair.image), frozenset(spelling(text, study.task) for text in (pair.caption, pair.rival))

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._transaction() as db:
            _save_study(db, study)
            if not (pairs := list(pairs)):
                return
            known = {identity(self._pair(*cells)): pair_id for pair_id, *cells in db.execute("SELECT * FROM pairs")}
            for pair in pairs:
                if (key := identity(pair)) in known:
                    (earlier,) = db.execute("SELECT review_reason FROM pairs WHERE id = ?", [known[key]]).fetchone()
                    changes = pair.place, self._reason_for_both(earlier, pair), known[key]
                    db.execute("UPDATE pairs SET place = ?, review_reason = ? WHERE id = ?", changes)
                    continue
                name = Path(os.path.relpath(pair.image, self.path.parent)).as_posix()
                inserted = db.execute("INSERT INTO pairs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (name, *pair[1:]))
                known[key] = inserted.lastrowid

    def turn(self, rater: str, votes_per_pair: int) -> Turn:
        """The rater's unanswered pair, unless others took its place; or else the first that needs their vote."""
        values = {"rater": rater, "wanted": votes_per_pair, "now": time.time(), "hold": HOLD_SECONDS}
        with self._transaction() as db:
            db.execute(_WITHDRAW, values)
            if not db.execute(_RENEW, values).rowcount:
                db.execute(_ISSUE, values | {"ticket": _new_ticket()})
            waiting = self._tickets(db, "rater = ? AND vote IS NULL", rater)
            ticket, caption = (waiting[0].name, waiting[0].pair.caption) if waiting else (None, None)
            (last_ticket,) = db.execute(_LAST, values).fetchone() or (None,)
            return Turn(ticket, caption, last_ticket, *map(int, db.execute(_PROGRESS, values).fetchone()))

    def vote(self, ticket: str, vote: str, votes_per_pair: float = math.inf) -> bool:
        """Whether the ticket now holds this vote. One that was used keeps its first.

        A full pair takes no more, except in place of an answer that was undone.
        """
        with self._transaction() as db:
            db.execute(_VOTE, {"vote": vote, "ticket": ticket, "wanted": votes_per_pair})
            return db.execute("SELECT vote FROM tickets WHERE ticket = ?", [ticket]).fetchone() == (vote,)

    def undo(self, ticket: str) -> bool:
        """Take back a rater's last answer, and no earlier one. A new ticket disarms late copies of requests."""
        with self._transaction() as db:
            (rater,) = db.execute("SELECT rater FROM tickets WHERE ticket = ?", [ticket]).fetchone() or (None,)
            is_last = db.execute(_LAST, {"rater": rater}).fetchone() == (ticket,)
            if is_last:
                db.execute(_UNDO, (_new_ticket(), time.time(), ticket))
            return is_last

    def ticket(self, name: str) -> Ticket | None:
        with self._connection() as db:
            return next(iter(self._tickets(db, "ticket = ?", name)), None)

    def photo(self, ticket: str) -> Path | None:
        issued = self.ticket(ticket)
        return issued.pair.image if issued else None

    def photos(self) -> list[Path]:
        """In the order in which they were added."""
        if self.is_new:
            return []
        with self._connection() as db:
            names = db.execute("SELECT image FROM pairs GROUP BY image ORDER BY min(id)")
            return [self._located(name) for (name,) in names]

    def votes(self) -> list[Row]:
        """One row for each answer, with the photo's whole path."""
        with self._connection() as db:
            cursor = db.execute(_TICKETS.format("rater, vote", "vote NOT NULL"))  # Every version has these columns.
            answered = [(rater, vote, self._pair(*cells)) for rater, vote, _, *cells in cursor]
            waiting = [self._pair(*cells) for _, *cells in db.execute(_UNANSWERED)]
        # Once all the pairs have a vote, it does not matter which of them a reward put first.
        is_finished = all(pair.review_reason != routes.UNCERTAIN for pair in waiting)
        random_reasons = (routes.NO_REASON, routes.UNCERTAIN) if is_finished else (routes.NO_REASON,)
        rows = []
        for rater, vote, pair in answered:
            row: Row = {"image": str(pair.image), "caption": pair.caption, "source": pair.source}
            if pair.rival:
                row |= {"rival": pair.rival, "rival_source": pair.rival_source}
            if pair.review_reason not in random_reasons:
                row["review_reason"] = pair.review_reason
            rows.append(row | {"rater": rater, "vote": vote})
        return rows

    def _reason_for_both(self, earlier: str, pair: Pair) -> str:
        """For a pair that is added again. A random sample must neither lose pairs to `route` nor gain them from it."""
        was_routed = earlier in (routes.DOUBTFUL, routes.SPOT_CHECK)
        is_routed = pair.review_reason in (routes.DOUBTFUL, routes.SPOT_CHECK)
        if was_routed and not is_routed:
            raise InputError(
                f"{self.path} already has {pair.image.name} with this caption, because `route` sent it to review. "
                "A random sample needs a file of its own. Name another --output."
            )
        return earlier if is_routed and not was_routed else pair.review_reason or earlier

    def _tickets(self, db: sqlite3.Connection, condition: str, *values: str) -> list[Ticket]:
        rows = db.execute(_TICKETS.format("ticket, rater, vote, taken_back", condition), values)
        return [Ticket(name, rater, vote, undone, self._pair(*cells)) for name, rater, vote, undone, _, *cells in rows]

    def _pair(self, image: str, caption: str, source: str, place: float, *later_fields: str) -> Pair:
        return Pair(self._located(image), caption, source, place, *later_fields)

    def _located(self, image: str) -> Path:
        return Path(os.path.normpath(self.path.parent / image))

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as db:
                yield db
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot use {self.path}: {error}. Check the file and the disk.") from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db


def is_store(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def rater_name(typed: str) -> str:
    return " ".join(typed.casefold().split())


def spelling(caption: str, task: Task) -> str:
    """Captions that share it are rated once. Labels of claims count characters, so there every one matters."""
    return caption if task == "claims" else normalise(caption)


def content_of(image: str | Path) -> str:
    """The same for copies of a photo. One that is not there stands for itself."""
    return Photo(image).key if Path(image).is_file() else str(image)


def _save_study(db: sqlite3.Connection, study: Study) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version < FORMAT_VERSION:
        if version:
            statements = [statement for brought, statement in _UPGRADES if brought > version]
        else:
            statements = _SCHEMA.split(";\n")
        for statement in statements:  # `executescript` would commit.
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    db.execute("DROP TABLE IF EXISTS study")
    db.execute(f"CREATE TABLE study ({', '.join(Study._fields)})")
    db.execute(f"INSERT INTO study VALUES ({', '.join('?' * len(study))})", study)


def _new_ticket() -> str:
    return secrets.token_urlsafe(16)
