"""Captioners side by side, on the photos that all of them captioned."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from vqar_reward.data.ratings import pair_keys
from vqar_reward.errors import InputError
from vqar_reward.evaluation import counting
from vqar_reward.evaluation.witnesses import TERMS, Witnesses
from vqar_reward.files import whole_folder
from vqar_reward.jobs.scoring import Job
from vqar_reward.report.document import BRACKETS, Card, Report, Term, counted, show
from vqar_reward.report.results import to_json, versions
from vqar_reward.scorers.base import Scorer
from vqar_reward.stats.intervals import Interval, compare_ratios, mean_interval, totals_by_photo
from vqar_reward.stats.metrics import wins
from vqar_reward.text.words import normalise

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # It added the counts of claims, objects and words.
_COLUMNS = {
    "score": Term("Mean score", "The reward's probability that a person accepts a caption."),
    "difference": Term("Lead over the first", "In mean score, photo by photo."),
    "win_rate": Term("Photos won against the first", "By the reward. A tie counts half."),
    "human_win_rate": Term("Photos won by people's ratings", "Against the first. A tie counts half."),
    "rated_photos": "Photos rated for both",
}
_GALLERY_PHOTOS, _CARD_CAPTIONS = 12, 5
_DECIMALS = 6  # Means that are equal can differ in their last bits, and must still tie.


def compare(
    jobs: Mapping[str, Job],
    reward: Scorer,
    output: Path,
    ratings: pd.DataFrame | None = None,
    witnesses: Witnesses | None = None,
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
        figures[name] |= {
            "difference": mean_interval((own - rival).round(_DECIMALS)),
            "win_rate": _win_rate(own, rival),
        }
        if known is not None:
            figures[name] |= _by_people(tables[name], tables[first], known)
    by_reward, witnesses = list(figures[others[0]]), witnesses or Witnesses()
    for name, witnessed in _by_counts(tables, shared.index, witnesses, reward).items():
        figures[name] |= witnessed
    about = {"format_version": FORMAT_VERSION, "model": reward.description, "versions": versions()}
    results = about | {"photos": len(shared), "left_out_photos": left_out, "captioners": figures}

    report = Report("Captioners compared", answer(results))
    if left_out:
        counts = by_photo.isna().sum()
        lacking = ", ".join(f"{_short_names(jobs)[name]} lacks {count}" for name, count in counts.items() if count)
        report.notice(
            f"{left_out} of {len(by_photo)} photos are left out, because some file has no scored caption for them: "
            f"{lacking}. A captioner that skipped its hardest photos looks better than it is."
        )
    rows = [[_COLUMNS[key], *(row.get(key, "") for row in figures.values())] for key in by_reward]
    report.table(["", *_short_names(jobs).values()], rows, "no photo has a rated caption from both.")
    report.paragraph(f"{BRACKETS} A captioner that was tuned or reranked with this reward is flattered by it.")
    report.heading("What they say, and how much of it is false")
    report.paragraph(
        "Claims are counted by the reward. It has no part in the other figures."
        if reward.checks_truth
        else "The reward has no part in these figures. With --model strict, it would also count true and false claims."
    )
    for notice in witnesses.notices:
        report.notice(notice)
    rows = [
        [label, *(row.get(f"{key}{suffix}", "") for row in figures.values())]
        for key, term in (counting.TERMS | TERMS).items()
        if key in figures[first]
        for label, suffix in ((term, ""), ("Change from the first", "_difference"))
    ]
    report.table(["", *_short_names(jobs).values()], rows, "there is no object to count, or only one photo.")
    report.heading("Photos on which they differ most")
    cards = []
    for photo in (shared.max(axis=1) - shared.min(axis=1)).nlargest(_GALLERY_PHOTOS).index:
        lines = []
        for name, short in _short_names(jobs).items():
            own = tables[name][tables[name].photo == photo]
            texts = [f"{row.record.caption} ({row.score:.2f})" for row in own.itertuples()]
            more = [f"and {len(texts) - _CARD_CAPTIONS} more"] * (len(texts) > _CARD_CAPTIONS)
            lines.append((f"{short}, mean score {shared[name][photo]:.2f}", " | ".join(texts[:_CARD_CAPTIONS] + more)))
        cards.append(Card(jobs[name].photo(own.record.iloc[0]), lines))
    report.gallery(cards)
    report.paragraph(f"The reward is {reward.description}.")
    with whole_folder(output, "metrics.json") as draft:
        (draft / "metrics.json").write_text(to_json(results, indent=2))
        report.write(draft / "report.html")
    return results


def answer(results: dict[str, Any]) -> Iterator[str]:
    """Who wins against the first captioner, by the reward and by people."""
    figures, photos, left_out = results["captioners"], results["photos"], results["left_out_photos"]
    (first, *others), size = _short_names(figures).items(), counted(photos, "photo")
    for name, short in others:
        outcomes = (
            f"{short} beats {first[1]}",
            f"{first[1]} beats {short}",
            f"neither {short} nor {first[1]} clearly wins",
        )
        lead = figures[name]["difference"]
        if "true_claims" in figures[name]:
            yield from _claims_compared(figures[first[0]], figures[name], first[1], short)
        yield f"By the reward's score, {lead.verdict(*outcomes)} on {size}: the lead of {short} is {show(lead)}."
        if figures[name].get("rated_photos"):
            won = figures[name]["human_win_rate"]
            verdict = Interval(*(bound - 0.5 for bound in won)).verdict(*outcomes)
            yield f"By people's ratings, {verdict}: {short} wins {won.value:.0%} of {figures[name]['rated_photos']:,}."
        if "chair_i" in figures[name]:
            yield from _objects_compared(figures[first[0]], figures[name], short)
    if left_out:
        yield f"This leaves out {counted(left_out, 'photo')} for which some captioner has no scored caption."


def _claims_compared(first: dict[str, Interval], own: dict[str, Interval], rival: str, name: str) -> Iterator[str]:
    """Before the score, which a caption can raise by saying less."""
    for kind in ("true", "false"):
        key = f"{kind}_claims"
        how = own[f"{key}_difference"].verdict("more", "fewer", "not clearly more or fewer")
        counts = f"{own[key].value:.2f} a caption against {first[key].value:.2f}"
        yield f"{name} makes {how} {kind} claims than {rival}: {counts}."


def _objects_compared(first: dict[str, Interval], own: dict[str, Interval], name: str) -> Iterator[str]:
    how = own["chair_s_difference"].verdict("more often", "less often", "neither clearly more nor less often")
    said = {key: (own[key].value, first[key].value) for key in ("chair_s", "object_recall", "words")}
    yield "By people's labels, {} names an absent object {}: in {:.1%} of captions against {:.1%}.".format(
        name, how, *said["chair_s"]
    )
    yield "It names {:.0%} of the objects against {:.0%}, in {:.1f} words against {:.1f}.".format(
        *said["object_recall"], *said["words"]
    )


def _by_counts(
    tables: Mapping[str, pd.DataFrame], photos: pd.Index, witnesses: Witnesses, reward: Scorer
) -> dict[str, dict[str, Interval]]:
    """Each captioner's figures on `photos`, with each one's paired difference from the first captioner's."""
    totals = {}
    for name, table in tables.items():
        own = table[table.photo.isin(photos)]
        captions = [record.caption for record in own.record]
        counts = witnesses.measure([photo.name for photo in own.file], captions)
        if reward.checks_truth:
            counts = counting.claim_counts(counting.check_claims(reward, own.file.to_list(), captions)) | counts
        totals[name] = {key: totals_by_photo(rows, own.photo) for key, rows in counts.items()}
    first, *_ = tables
    figures: dict[str, dict[str, Interval]] = {name: {} for name in tables}
    for name, measured in totals.items():
        for key, own_totals in measured.items():
            paired = compare_ratios({"own": own_totals, "first": totals[first][key]})
            figures[name] |= {key: paired["own"]} | (
                {} if name == first else {f"{key}_difference": paired["difference"]}
            )
    return figures


def _short_names(names: Collection[str]) -> dict[str, str]:
    """Without the folders that they share."""
    paths = {name: Path(name).absolute() for name in names}
    shared = os.path.commonpath([path.parent for path in paths.values()])
    return {name: str(path.relative_to(shared)) for name, path in paths.items()}


def _win_rate(own: np.ndarray, rival: np.ndarray) -> Interval:
    return mean_interval(wins((own - rival).round(_DECIMALS), np.zeros(len(own))))


def _by_people(own: pd.DataFrame, rival: pd.DataFrame, known: pd.Series) -> dict[str, Any]:
    """The win rate by mean share of yes, on the photos where both captioners have a rated caption."""

    def by_photo(table: pd.DataFrame) -> pd.Series:
        keys = [(row.photo, normalise(row.record.caption)) for row in table.itertuples()]
        return known.reindex(keys).groupby(level=0).mean()

    both = pd.concat([by_photo(own), by_photo(rival)], axis=1).dropna().to_numpy()
    return {"human_win_rate": _win_rate(*both.T), "rated_photos": len(both)}


def _scores(job: Job) -> pd.DataFrame:
    """Photos are matched by content, so each captioner may have its own copy of them."""
    job.logits()
    scored = ((job.photo(row.record), row) for row in job if not row.error)
    rows = [(photo.key, photo, float(expit(row.logit)), row.record) for photo, row in scored]
    return pd.DataFrame(rows, columns=["photo", "file", "score", "record"])
