"""Captioners side by side, on the photos that all of them captioned."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.special import expit

from vqar_reward.data.ratings import pair_keys
from vqar_reward.errors import InputError
from vqar_reward.files import whole_folder
from vqar_reward.jobs.scoring import Job
from vqar_reward.report.document import Card, Report
from vqar_reward.report.results import to_json, versions
from vqar_reward.scorers.base import Scorer
from vqar_reward.stats.intervals import mean_interval
from vqar_reward.stats.metrics import wins
from vqar_reward.text.words import normalise

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_COLUMNS = {
    "score": "Mean score",
    "difference": "Less the first's",
    "win_rate": "Photos won against the first",
    "human_win_rate": "Won by people's ratings",
    "rated_photos": "Photos rated for both",
}
_GALLERY_PHOTOS = 12


def compare(
    jobs: Mapping[str, Job], reward: Scorer, output: Path, ratings: pd.DataFrame | None = None
) -> dict[str, Any]:
    """Write `metrics.json` and `report.html`. A photo counts once, with the mean score of its captions."""
    tables = {name: _scores(job) for name, job in jobs.items()}
    by_photo = pd.DataFrame({name: table.groupby("photo").score.mean() for name, table in tables.items()})
    shared = by_photo.dropna()
    if shared.empty:
        raise InputError("No photo has a scored caption in every file. Compare captions of the same photos.")
    if left_out := len(by_photo) - len(shared):
        logger.warning("Left out %d photos that lack a scored caption in some file.", left_out)

    first, *others = jobs
    figures: dict[str, dict[str, Any]] = {name: {"score": mean_interval(shared[name].to_numpy())} for name in jobs}
    known = None if ratings is None else ratings.rating.groupby(pair_keys(ratings)).mean()
    for name in others:
        own, rival = shared[name].to_numpy(), shared[first].to_numpy()
        figures[name] |= {"difference": mean_interval(own - rival), "win_rate": mean_interval(wins(own, rival))}
        if known is not None:
            figures[name] |= _by_people(tables[name], tables[first], known)
    about = {"format_version": FORMAT_VERSION, "model": reward.description, "versions": versions()}
    results = about | {"photos": len(shared), "left_out_photos": left_out, "captioners": figures}

    report = Report("Captioners compared")
    report.paragraph(
        f"{len(shared):,} photos. Reward: {reward.description}. Brackets hold 95% intervals from a bootstrap over "
        "photos, and a tie counts half. A captioner that was tuned or reranked with this reward is flattered by it."
    )
    columns = figures[others[0]]
    rows = [[name, *(row.get(column, "") for column in columns)] for name, row in figures.items()]
    report.table(["Captions", *(_COLUMNS[column] for column in columns)], rows)
    report.heading("Photos on which they differ most")
    cards = []
    for photo in (shared.max(axis=1) - shared.min(axis=1)).nlargest(_GALLERY_PHOTOS).index:
        shown = {name: table[table.photo == photo].iloc[0] for name, table in tables.items()}
        lines = [(f"{name}, score {row.score:.2f}", row.record.caption) for name, row in shown.items()]
        cards.append(Card(jobs[first].photo(shown[first].record), lines))
    report.gallery(cards)
    with whole_folder(output, "metrics.json") as draft:
        (draft / "metrics.json").write_text(to_json(results, indent=2))
        report.write(draft / "report.html")
    return results


def _by_people(own: pd.DataFrame, rival: pd.DataFrame, known: pd.Series) -> dict[str, Any]:
    """The win rate by mean share of yes, on the photos where both captioners have a rated caption."""

    def by_photo(table: pd.DataFrame) -> pd.Series:
        keys = [(row.photo, normalise(row.record.caption)) for row in table.itertuples()]
        return known.reindex(keys).groupby(level=0).mean()

    both = pd.concat([by_photo(own), by_photo(rival)], axis=1).dropna().to_numpy()
    return {"human_win_rate": mean_interval(wins(*both.T)), "rated_photos": len(both)}


def _scores(job: Job) -> pd.DataFrame:
    """Photos are matched by content, so each captioner may have its own copy of them."""
    job.logits()
    rows = [(job.photo(row.record).key, expit(row.logit), row.record) for row in job if not row.error]
    return pd.DataFrame(rows, columns=["photo", "score", "record"])
