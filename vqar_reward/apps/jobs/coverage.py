"""How much of its input a job could read, and what follows from that for its outputs and its exit status."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from vqar_reward.data.records import Record
from vqar_reward.data.samples import Damage
from vqar_reward.errors import IncompleteError
from vqar_reward.files import OutputRecord

logger = logging.getLogger(__name__)

SHOWN_FAILURES = 10  # The log names this many, and only counts the rest.


class Part(NamedTuple):
    """One file of the input."""

    name: str
    rows: int
    failed: int
    is_damaged: bool = False  # Then it had more rows, and nobody knows how many.


class Coverage(NamedTuple):
    parts: Sequence[Part]
    max_failed: float  # the share of the input that the user lets fail

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def failed(self) -> int:
        return sum(part.failed for part in self.parts)

    @property
    def damaged(self) -> list[str]:
        return [part.name for part in self.parts if part.is_damaged]

    @property
    def total(self) -> str:
        """For summaries."""
        return f"at least {self.rows:,}" if self.damaged else f"{self.rows:,}"

    @property
    def failed_share(self) -> float:
        """A damaged shard counts as failed whole, and as having been as large as the largest."""
        largest = max([1, *(part.rows for part in self.parts)])
        unknown = largest * len(self.damaged)
        sound = [part for part in self.parts if not part.is_damaged]
        failed = unknown + sum(part.failed for part in sound)
        rows = unknown + sum(part.rows for part in sound)
        return failed / rows if rows else 0.0

    def would_lose(self, output: Path) -> bool:
        """Whether `output` was made from more rows than could be read now, by a loss that the user has not accepted."""
        is_short = bool(self.damaged) or self.failed_share > self.max_failed
        return is_short and self.rows - self.failed < rows_behind(output)

    def check_overwrite(self, output: Path) -> None:
        """Call it before `output` is written. It raises if that `would_lose` rows."""
        if self.would_lose(output):
            raise IncompleteError(
                f"Only {self.rows - self.failed:,} of {self.total} rows could be read, and {output} was made from "
                f"{rows_behind(output):,}. So it is kept, and nothing is written. Mend the input, or move that file."
            )

    def note(self, output: Path) -> None:
        """Call it once `output` is written."""
        OutputRecord(output).note(rows_read=self.rows - self.failed)

    def conclude(self) -> None:
        """Give the totals of what failed, and raise if that is too much."""
        if self.failed:
            logger.warning("%s of %s rows failed.", f"{self.failed:,}", self.total)
        if self.damaged:
            logger.warning("Shards whose lost samples cannot be counted: %s.", listed(self.damaged))
        if self.failed_share > self.max_failed:
            counting = ", counting each damaged shard whole" if self.damaged else ""
            raise IncompleteError(
                f"{100 * self.failed_share:.3g}% of the input failed{counting}. Mend it and run the command again, "
                "or accept a share of failures with --max-failed."
            )


def count_parts(outcomes: Iterable[tuple[Record, bool]]) -> list[Part]:
    """From each record, and whether it failed."""
    rows: Counter[str | Path] = Counter()
    failed: Counter[str | Path] = Counter()
    damaged = set()
    for record, has_failed in outcomes:
        is_row = not isinstance(record.image, Damage)
        # Adding 0 still lists the file, which matters for a shard that holds nothing but damage.
        rows[record.source] += is_row
        failed[record.source] += is_row and has_failed
        if not is_row:
            damaged.add(record.source)
    return [Part(Path(name).name, count, failed[name], name in damaged) for name, count in rows.items()]


def rows_behind(output: Path) -> int:
    """How many rows the job that wrote it could read."""
    return OutputRecord(output).notes.get("rows_read", 0) if output.exists() else 0


def listed(names: Sequence[str]) -> str:
    more = len(names) - SHOWN_FAILURES
    shown = ", ".join(names[:SHOWN_FAILURES])
    return f"{shown} and {more:,} more" if more > 0 else shown
