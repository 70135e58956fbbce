"""Captioners side by side, on the photos that all of them captioned."""

import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from vqar_reward.apps.jobs.comparison_captions import Captioning
from vqar_reward.apps.jobs.comparison_report import Rerun, comparison_report
from vqar_reward.apps.jobs.origins import cell_of, origin_of
from vqar_reward.apps.jobs.scoring import Job
from vqar_reward.captioning.greedy import REACHED_LIMIT
from vqar_reward.captioning.tuning import SEEN_IN_TRAINING
from vqar_reward.claims.splitting import is_blank
from vqar_reward.data.ratings import pair_keys, photo_keys
from vqar_reward.errors import InputError
from vqar_reward.evaluation import counting
from vqar_reward.evaluation.annotations import Annotations
from vqar_reward.evaluation.counting import Checked, Unchecked
from vqar_reward.files import whole_folder
from vqar_reward.report.results import to_json, versions
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats.intervals import Interval, compare_ratios, mean_interval, share_interval, totals_by_photo
from vqar_reward.stats.metrics import wins
from vqar_reward.text.words import normalise

logger = logging.getLogger(__name__)

FORMAT_VERSION = 6  # It leaves out photos that a run trained on, and `best` names no captioner that is flattered.
_DECIMALS = 6  # Means that are equal can differ in their last bits, and must still tie.

Duel = Callable[[str, str], np.ndarray]  # for two captioners, a value on each photo that both can be judged on


def compare(
    jobs: Mapping[str, Job],
    reward: Scorer,
    output: Path,
    rerun: Rerun,
    ratings: pd.DataFrame | None = None,
    annotations: Annotations | None = None,
    captioning: Captioning | None = None,
) -> dict[str, Any]:
    """Write `metrics.json` and `report.html`. A photo counts once, with the mean score of its captions.

    `ratings` come from `load_ratings` or from `load_choices`. `captioning` is what wrote the jobs' captions, if the
    user did not bring them.
    """
    tables: dict[str, pd.DataFrame] = {}
    sizes: dict[str, dict[str, int]] = {}
    for name, job in jobs.items():
        tables[name], sizes[name] = _counted_captions(name, job, reward)
    origins = {name: origin_of(table.record, reward) for name, table in tables.items()}
    tables, trained_photos = _without_trained_photos(tables)
    by_photo = pd.DataFrame({name: table.groupby("photo").score.mean() for name, table in tables.items()})
    shared = by_photo.dropna()
    if shared.empty:
        raise InputError("No photo has a scored caption in every file. Compare captions of the same photos.")
    if left_out := len(by_photo) - len(shared):
        logger.warning("Left out %d photos that lack a scored caption in some file.", left_out)
    for name, table in tables.items():
        sizes[name]["counted"] = int(table.photo.isin(shared.index).sum())

    def lead(captioner: str, rival: str) -> np.ndarray:
        return (shared[captioner] - shared[rival]).to_numpy().round(_DECIMALS)

    first, *others = jobs
    figures: dict[str, dict[str, Any]] = {name: {"score": mean_interval(shared[name].to_numpy())} for name in jobs}
    for name in others:
        leads = lead(name, first)
        figures[name] |= {"difference": mean_interval(leads), "win_rate": share_interval(_wins(leads))}
    by_reward = _best(jobs, lead)
    best = {"reward": by_reward if origins[by_reward["name"]].flattered == "no" else None}
    people = None
    if ratings is not None:
        people = "choices" if "rival" in ratings else "ratings"
        won = _won_by_choices(tables, ratings) if people == "choices" else _won_by_ratings(tables, ratings)
        for name in others:
            shares = won(name, first)
            figures[name] |= {"human_win_rate": share_interval(shares), "rated_photos": len(shares)}
        best["people"] = _best(jobs, lambda captioner, rival: won(captioner, rival) - 0.5)
    annotations = annotations or Annotations()
    for name, counted_figures in _by_counts(tables, shared.index, annotations, reward).items():
        figures[name] |= counted_figures
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": reward.description,
        "versions": versions(),
        "people": people,
        "photos": len(shared),
        "left_out_photos": left_out,
        "trained_photos": captioning.trained_photos if captioning else trained_photos,
        "captions": sizes,
        "origins": {name: origin._asdict() for name, origin in origins.items()},
        "decoding": {name: captioning.decodings[name]._asdict() for name in jobs} if captioning else {},
        "best": best,
        "captioners": figures,
    }

    report = comparison_report(results, tables, by_photo, annotations.notices, rerun)
    with whole_folder(output, "metrics.json") as draft:
        (draft / "metrics.json").write_text(to_json(results, indent=2))
        report.write(draft / "report.html")
    return results


def _without_trained_photos(tables: Mapping[str, pd.DataFrame]) -> tuple[dict[str, pd.DataFrame], int]:
    """A photo that one captioner trained on is left out for all, and counted."""
    trained_on = set()
    for table in tables.values():
        trained_on |= {row.photo for row in table.itertuples() if cell_of(row.record, SEEN_IN_TRAINING) == "yes"}
    unseen = {name: table[~table.photo.isin(trained_on)] for name, table in tables.items()}
    for name, table in unseen.items():
        if table.empty:
            raise InputError(f"A captioner trained on every photo of {name}. Compare captions of other photos.")
    return unseen, len(trained_on)


def _best(names: Collection[str], lead: Duel) -> dict[str, Any]:
    """The captioner whose smallest lead over another is the largest, and its lead over each of them."""

    def smallest_lead(captioner: str) -> float:
        leads_by_rival = [lead(captioner, rival) for rival in names if rival != captioner]
        return min((leads.mean() for leads in leads_by_rival if len(leads)), default=-np.inf)

    best = max(names, key=smallest_lead)
    return {"name": best, "leads": {rival: mean_interval(lead(best, rival)) for rival in names if rival != best}}


def _by_counts(
    tables: Mapping[str, pd.DataFrame], photos: pd.Index, annotations: Annotations, reward: Scorer
) -> dict[str, dict[str, Interval]]:
    """Each captioner's figures on `photos`, with each one's paired difference from the first captioner's."""
    totals = {}
    for name, table in tables.items():
        rows = table[table.photo.isin(photos)]
        captions = [record.caption for record in rows.record]
        counts = annotations.measure([photo.name for photo in rows.file], captions)
        if reward.checks_truth:
            counts = counting.claim_counts(rows.checked.to_list()) | counts
        reached_limit = [cell_of(record, REACHED_LIMIT) == "yes" for record in rows.record]
        counts |= counting.broken_counts(captions, reached_limit)
        totals[name] = {key: totals_by_photo(key_counts, rows.photo) for key, key_counts in counts.items()}
    first, *_ = tables
    figures: dict[str, dict[str, Interval]] = {name: {} for name in tables}
    for name, totals_by_key in totals.items():
        for key, key_totals in totals_by_key.items():
            paired = compare_ratios({"captioner": key_totals, "first": totals[first][key]})
            figures[name][key] = paired["captioner"]
            if name != first:
                figures[name][f"{key}_difference"] = paired["difference"]
    return figures


def _wins(leads: np.ndarray) -> np.ndarray:
    return wins(leads.round(_DECIMALS), np.zeros(len(leads)))


def _won_by_ratings(tables: Mapping[str, pd.DataFrame], ratings: pd.DataFrame) -> Duel:
    """By the mean share of yes, on the photos where both captioners have a rated caption."""
    rating_by_pair = ratings.rating.groupby(pair_keys(ratings)).mean()
    photo_means = {}
    for name, table in tables.items():
        pairs = list(zip(table.photo, table.text, strict=True))
        photo_means[name] = rating_by_pair.reindex(pairs).groupby(level=0).mean()

    def won(captioner: str, rival: str) -> np.ndarray:
        leads = photo_means[captioner] - photo_means[rival]
        return _wins(leads.dropna().to_numpy())

    return won


def _won_by_choices(tables: Mapping[str, pd.DataFrame], choices: pd.DataFrame) -> Duel:
    """Each photo's share of the choices between a caption of one and a caption of the other."""
    texts = {side: choices[side].map(normalise) for side in ("caption", "rival")}
    one_way = choices[["share", "votes"]].assign(photo=photo_keys(choices), text=texts["caption"], other=texts["rival"])
    other_way = one_way.assign(share=1 - one_way.share, text=one_way.other, other=one_way.text)
    both_ways = pd.concat([one_way, other_way])
    written = {name: table[["photo", "text"]].drop_duplicates() for name, table in tables.items()}

    def won(captioner: str, rival: str) -> np.ndarray:
        duels = both_ways.merge(written[captioner]).merge(written[rival].rename(columns={"text": "other"}))
        votes_won = (duels.share * duels.votes).groupby(duels.photo).sum()
        votes = duels.votes.groupby(duels.photo).sum()
        return (votes_won / votes).to_numpy(float)

    return won


def _counted_captions(name: str, job: Job, reward: Scorer) -> tuple[pd.DataFrame, dict[str, int]]:
    """The captions that figures may be about, and how many others there are.

    Photos are matched by content, so each captioner may have its own copy of them.
    """
    scored = []
    unchecked = []
    blank = 0
    for row in job:
        if is_blank(row.record.caption) and not isinstance(row.record.image, InputError):
            blank += 1
        elif row.error:
            unchecked.append(Unchecked(row.record.where, str(row.record.caption or ""), row.error))
        else:
            scored.append((job.photo(row.record), float(expit(row.logit)), row.record, normalise(row.record.caption)))
    table = pd.DataFrame(scored, columns=["file", "score", "record", "text"])
    table["photo"] = [photo.key for photo in table.file]
    if reward.checks_truth:
        outcomes = counting.check_claims(reward, table.file.to_list(), [record.caption for record in table.record])
        unchecked += [outcome for outcome in outcomes if isinstance(outcome, Unchecked)]
        table["checked"] = pd.Series(outcomes, dtype=object)
        table = table.loc[[isinstance(outcome, Checked) for outcome in outcomes]]
        counting.require_countable(table.checked.to_list(), unchecked, name)
    if table.empty:
        raise InputError(f"Every caption of {name} is blank or failed. Check its column of captions, and its photos.")
    claims = sum(failure.claims for failure in unchecked)
    return table, {"blank": blank, "unchecked": len(unchecked), "unchecked_claims": claims}
