"""A verifier against labelled claims, beside its backbone's cosine."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vqar_reward.claims.verdicts import SUPPORTED, Verdict
from vqar_reward.data.labelled_claims import LabelledCaption, is_marked
from vqar_reward.data.pairs import flattened
from vqar_reward.errors import InputError
from vqar_reward.files import whole_folder
from vqar_reward.report import plots
from vqar_reward.report.document import BRACKETS, Report, Term, counted, show
from vqar_reward.report.results import to_json, versions
from vqar_reward.scorers.claim_verifier import ClaimVerifier
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats import metrics
from vqar_reward.stats.intervals import Interval, compare, mean_interval

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # It added `models` and `differences`, for several rewards.
ALL = "all"
_TERMS = {
    "claims": Term("Claims", "Those that are labelled true or false."),
    "auc": Term("AUC", "How often a true claim scores above a false one. Chance is 0.5."),
    "cosine_auc": Term("Cosine's AUC", "The same for the backbone's plain similarity."),
    "bias": Term("Bias", "The mean score minus the share of claims that are true."),
    "false_marked": Term("False claims marked", f"The share that score under {SUPPORTED}."),
    "true_marked": Term("True claims marked", "The same, for those that should not be."),
    "phrase_found": Term("Phrase found", "Among false claims, how often the marked words overlap the false ones."),
}


def verdicts_on(scorer: Scorer, captions: Sequence[LabelledCaption]) -> list[list[Verdict]]:
    """A scorer that is no verifier scores each claim as a caption of its own."""
    photos = [caption.photo for caption in captions]
    claims = [[labelled.claim for labelled in caption.claims] for caption in captions]
    if isinstance(scorer, ClaimVerifier):
        return scorer.verify(photos, claims, progress=True)
    pairs = flattened(photos, [[claim.text for claim in caption_claims] for caption_claims in claims])
    logits = iter(scorer.logits(*pairs, progress=True).tolist())
    return [[Verdict(claim, next(logits)) for claim in caption_claims] for caption_claims in claims]


def judged_claims(reward: Scorer, captions: Sequence[LabelledCaption]) -> pd.DataFrame:
    """A row for each claim that is labelled true or false, with the reward's verdict."""
    rows = []
    for caption, verdicts in zip(captions, verdicts_on(reward, captions), strict=True):
        for (claim, label, phrases), verdict in zip(caption.claims, verdicts, strict=True):
            if label in ("true", "false"):
                is_phrase_found = is_marked(verdict.phrase, phrases) if phrases and verdict.doubts else None
                rows.append(
                    {
                        "photo": caption.photo,
                        "key": caption.photo.key,
                        "source": caption.source,
                        "text": claim.text,
                        "true": label == "true",
                        "logit": verdict.logit,
                        "score": verdict.score,
                        "found": is_phrase_found,
                    }
                )
    table = pd.DataFrame(rows)
    if table.empty or table.true.nunique() < 2:
        raise InputError("These claims need both a true and a false label among them. Label more.")
    return table


def unseen_by(captions: Sequence[LabelledCaption], trained_on: Collection[str]) -> list[LabelledCaption]:
    trained_on = set(trained_on)
    unseen = [caption for caption in captions if caption.photo.key not in trained_on]
    if left_out := len({caption.photo.key for caption in captions} & trained_on):
        if not unseen:
            raise InputError(f"The reward was trained on all {left_out} of these photos. Use claims about others.")
        logger.warning("Left out %d photos with labelled claims, because the reward trained on them.", left_out)
    return unseen


def on_claims(table: pd.DataFrame) -> dict[str, Any]:
    """The figures in `_TERMS`, for rows of `judged_claims`."""
    true = table.true.to_numpy()
    scores = table.score.to_numpy()
    photos = table.key.to_numpy()
    scorers = {"auc": scores}
    if "cosine" in table:
        scorers["cosine_auc"] = table.cosine.to_numpy()
    aucs = compare(metrics.auc, scorers, true.astype(float), photos)
    marked = scores < SUPPORTED
    phrased = table.found.notna()
    return {
        "claims": len(table),
        **{name: aucs[name] for name in scorers},
        "bias": mean_interval(scores - true, photos),
        "false_marked": mean_interval(marked[~true], photos[~true]),
        "true_marked": mean_interval(marked[true], photos[true]),
        "phrase_found": mean_interval(table.found[phrased].to_numpy(bool), photos[phrased]),
    }


def evaluate_claims(reward: Scorer, captions: Sequence[LabelledCaption], output: Path | None = None) -> dict[str, Any]:
    """Figures for all the claims about photos that `reward` never trained on, and for each source's."""
    captions = unseen_by(captions, reward.calibration.trained_photos)
    table = judged_claims(reward, captions)
    if cosine := reward.baseline():
        table["cosine"] = cosine.logits(table.photo, table.text, progress=True)
    sources = dict(list(table.groupby("source"))) if table.source.nunique() > 1 else {}
    results = {
        "format_version": FORMAT_VERSION,
        "model": reward.description,
        "versions": versions(),
        "photos": table.key.nunique(),
        "labellers": sorted({caption.labeller for caption in captions}),
        "by_source": {name: on_claims(rows) for name, rows in ({ALL: table} | sources).items()},
    }
    if output is not None:
        with whole_folder(output, "metrics.json") as draft:
            (draft / "metrics.json").write_text(to_json(results, indent=2))
            _report(results, table).write(draft / "report.html")
    return results


def answer(results: Mapping[str, Any]) -> Iterator[str]:
    figures: dict[str, Interval] = results["by_source"][ALL]
    size = f"{counted(results['by_source'][ALL]['claims'], 'claim')} about {counted(results['photos'], 'photo')}"
    cosine = f", and cosine {figures['cosine_auc'].value:.3f}" if "cosine_auc" in figures else ""
    yield f"On {size}, the reward has an AUC of {show(figures['auc'])}{cosine}."
    false_marked = figures["false_marked"].value
    true_marked = figures["true_marked"].value
    yield f"It marks {false_marked:.0%} of false claims and {true_marked:.0%} of true ones."
    if "model" in results["labellers"]:
        yield f"{'The' if len(results['labellers']) == 1 else 'Some of the'} claims are model-labelled."


def _report(results: Mapping[str, Any], table: pd.DataFrame) -> Report:
    report = Report("The reward against labelled claims", answer(results))
    for source, figures in results["by_source"].items():
        report.heading("All claims" if source == ALL else f"Claims by {source or 'no named source'}")
        rows = [[_TERMS[name], value] for name, value in figures.items()]
        report.table(
            ["", "Figure"], rows, "it needs true and false claims, or their phrases and a reward that marks words."
        )
        if source == ALL:
            report.paragraph(BRACKETS)
            bins = metrics.reliability(table.score.to_numpy(), np.asarray(table.true, float))
            report.charts(*plots.reliability_diagram({"Reward": bins}, "Claims", "Share that are true"))
    report.paragraph(f"The reward is {results['model']}.")
    return report
