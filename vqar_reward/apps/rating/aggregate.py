"""From votes to a table for each split, and a report on how reliable they are."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vqar_reward.apps.rating import ratings_report, reliability
from vqar_reward.apps.rating.pooling import POOLINGS
from vqar_reward.data.ratings import load_ratings, pair_keys, pool, task_of
from vqar_reward.data.sources import Source, SourceLike
from vqar_reward.data.splits import SPLITS
from vqar_reward.data.store import Store, is_store, rater_name
from vqar_reward.data.writing import write_rows
from vqar_reward.errors import InputError
from vqar_reward.files import reserve_results, whole_folder
from vqar_reward.report.results import to_json

logger = logging.getLogger(__name__)

# The second added `dropped_raters`, the third `files`, the fourth `task` and `shares`, and the fifth missing photos.
FORMAT_VERSION = 5
_VOTES = "votes.csv"


def aggregate(
    ratings: SourceLike,
    output: str | Path,
    *,
    images: str | Path | None = None,
    retest: str | Path | None = None,
    drop_raters: Collection[str] = (),
) -> dict[str, Any]:
    """Write `all.jsonl`, such a table for each split, `metrics.json`, `report.html` and a store's `votes.csv`.

    The tables hold counts of yes and no, labelled claims or choices, as the raters' task was.

    Args:
        retest: A second, independent round of ratings of some of the same pairs.
        drop_raters: Raters whose votes are left out.
    """
    source = Source.of(ratings, images)
    output = Path(output)
    tables = [f"{name}.jsonl" for name in ("all", *SPLITS)]
    if is_store(Path(source)):
        tables.append(_VOTES)
    reserve_results(output, [*tables, "report.html"], [source, retest], "metrics.json", "alpha")
    task = task_of(source)
    if retest and task != "votes":
        raise InputError(f"A second round is compared by its yes and no, and {source} has none. Leave out --retest.")
    answers = POOLINGS[task].read(source)
    dropped = _named_raters(answers, drop_raters, source)
    answers = answers[~answers.rater.isin(dropped)]
    rows, splits, tallies, figures = POOLINGS[task].pool(answers, source)
    missing = [image for image in rows.image.unique() if not Path(image).is_file()]
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "files": tables,
        "task": task,
        "dropped_raters": dropped,
        "missing_photos": len(missing),
        "first_missing_photo": next(iter(missing), None),
    }
    results |= figures | reliability.summary(tallies)
    if task == "votes":
        first_round = pool(answers, source)
        second_round = load_ratings(replace(source, name=retest)) if retest else None
        results["retest"] = _retest(first_round, second_round)
    for warning in ratings_report.warnings(results):
        logger.warning("Warning: %s", warning)

    rows = rows.assign(image=[str(Path(image).absolute()) for image in rows.image])
    with whole_folder(output, "metrics.json") as draft:
        _write_table(draft / "all.jsonl", rows)
        for name in SPLITS:
            _write_table(draft / f"{name}.jsonl", rows[splits == name])
        if _VOTES in tables:
            votes = [row for row in Store(Path(source)).votes() if row["rater"] not in dropped]
            write_rows(draft / _VOTES, lambda: votes, {})
        (draft / "metrics.json").write_text(to_json(results, indent=2))
        ratings_report.ratings_report(results).write(draft / "report.html")
    return results


def _write_table(path: Path, table: pd.DataFrame) -> None:
    rows = table.to_dict("records")
    write_rows(path, lambda: rows, {})


def _named_raters(tallies: pd.DataFrame, asked: Collection[str], source: Source) -> list[str]:
    """As the ratings spell them."""
    raters = sorted(filter(None, tallies.rater.unique()))
    if asked and not raters:
        raise InputError(f"{source} does not say who rated. Name that column with --rater-column.")
    if unknown := [name for name in asked if rater_name(name) not in map(rater_name, raters)]:
        raise InputError(f"{source} has no rater named '{unknown[0]}'. Its raters include {raters[:20]}.")
    return [name for name in raters if rater_name(name) in map(rater_name, asked)]


def _retest(first: pd.DataFrame, second: pd.DataFrame | None) -> dict[str, float]:
    if second is None:
        return reliability.retest_differences(np.empty(0), np.empty(0))
    rounds = [table.rating.groupby(pair_keys(table)).mean() for table in (first, second)]
    both = pd.concat(rounds, axis=1, join="inner").to_numpy()
    if not len(both):
        raise InputError("The second round shares no pair with the first. Rate the same photos and captions again.")
    first_ratings, second_ratings = both.T
    return reliability.retest_differences(first_ratings, second_ratings)
