"""The protocols. Each has one scorer read a set's rows, and gives what every measure needs of it."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from vqar_reward.evaluation import protocols
from vqar_reward.evaluation.claim_accuracy import verdicts_on
from vqar_reward.report.document import Term
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats import metrics
from vqar_reward.stats.intervals import Statistic, mean_of


class Trial(NamedTuple):
    """A figure is `statistic(values, targets)`. Only `values` depends on the scorer."""

    key: str
    term: Term
    statistic: Statistic
    values: np.ndarray
    targets: np.ndarray
    photos: np.ndarray


Protocol = Callable[[Scorer, pd.DataFrame], Iterator[Trial]]  # Its first trial is the set's headline.

_TAU_C = Term("Kendall tau-c", "How well scores order the captions as the grades do: 0 is chance.")
_ORDER = Term("Order within a photo", "How often two captions of one photo are in the right order, as RL needs.")
_BY_SCORE = Term("The same by score", "How often the score, and not the grade, has them in that order.")
_CLAIMS = "How often a true claim scores above a false one. Chance is 0.5."


def on_votes(scorer: Scorer, rows: pd.DataFrame) -> Iterator[Trial]:
    logits = _logits(scorer, rows.image, rows.caption)
    shares = rows.rating.to_numpy()
    photos = rows.image.to_numpy()
    tau = Term("Kendall tau-b", "How well scores order the captions as the share of yes does: 0 is chance.")
    yield Trial("kendall_b", tau, metrics.kendall_b, logits, shares, photos)
    yield Trial("spearman", Term("Spearman rho", "The same, by ranks."), metrics.spearman, logits, shares, photos)
    auc = Term("ROC AUC", "How often an accepted caption outscores a rejected one.")
    yield Trial("auc", auc, metrics.auc, logits, shares, photos)
    ece = Term("ECE", "How far scores lie from the share of yes. Lower is better, if the scores are probabilities.")
    yield Trial("ece", ece, metrics.ece, expit(logits - scorer.midpoint), shares, photos)
    yield _order(logits, shares, photos)


def on_expert_grades(scorer: Scorer, rows: pd.DataFrame) -> Iterator[Trial]:
    """Each of a pair's three grades is a row of its own."""
    logits = _logits(scorer, rows.image, rows.caption)
    grades = np.stack(rows.grades)
    photos = rows.image.to_numpy()
    experts = grades.shape[1]
    yield Trial("kendall_c", _TAU_C, metrics.kendall_c, logits.repeat(experts), grades.ravel(), photos.repeat(experts))
    yield _order(logits, grades.mean(1), photos)


def on_grades(scorer: Scorer, rows: pd.DataFrame) -> Iterator[Trial]:
    logits = _logits(scorer, rows.image, rows.caption)
    ratings = rows.rating.to_numpy()
    photos = rows.image.to_numpy()
    yield Trial("kendall_c", _TAU_C, metrics.kendall_c, logits, ratings, photos)
    by_machine = (rows.kind != "human").to_numpy()
    if by_machine.any() and not by_machine.all():
        term = Term("Machines' captions alone", "Tau-c without people's captions, whose style gives them away.")
        yield Trial(
            "kendall_c_machines", term, metrics.kendall_c, logits[by_machine], ratings[by_machine], photos[by_machine]
        )
    if rows.image.duplicated().any():
        yield _order(logits, ratings, photos)


def on_several_scales(scorer: Scorer, rows: pd.DataFrame) -> Iterator[Trial]:
    """Ratings compare only within a `set`."""
    logits = _logits(scorer, rows.image, rows.caption)
    ratings = rows.rating.to_numpy()
    photos = rows.image.to_numpy()
    term = Term(
        "Kendall tau-b", "How well scores order the captions as people did, as the mean of the studies by size."
    )
    targets = np.column_stack([ratings, pd.factorize(rows.set)[0]])
    yield Trial("kendall_b", term, protocols.kendall_b_within_sets, logits, targets, photos)
    if rows.set.nunique() < 2:
        return
    for name in sorted(rows.set.unique()):
        inside = (rows.set == name).to_numpy()
        term = Term(f"Tau-b on {name}", "That study's ratings alone.")
        yield Trial(f"kendall_b {name}", term, metrics.kendall_b, logits[inside], ratings[inside], photos[inside])


def on_order(scorer: Scorer, rows: pd.DataFrame) -> Iterator[Trial]:
    """By the grade, with which a scorer reranks, and then by the score."""
    pairs = protocols.rated_apart(rows.rating.to_numpy(), rows.groupby(["set", "image"]).ngroup())
    photos = rows.image.to_numpy()[pairs[:, 0]]
    measures = {
        "within_photo_accuracy": (_ORDER, scorer.grades(rows.image, rows.caption, progress=True)),
        "within_photo_accuracy_by_score": (_BY_SCORE, _logits(scorer, rows.image, rows.caption)),
    }
    for key, (term, values) in measures.items():
        won = metrics.wins(*values[pairs.T])
        yield Trial(key, term, mean_of, won, won, photos)


def on_choices(scorer: Scorer, rows: pd.DataFrame) -> Iterator[Trial]:
    """By the grade, with which a scorer chooses, and then by the score."""
    photos = rows.image.to_numpy()
    grades = scorer.grades(pd.concat([rows.image, rows.image]), pd.concat([rows.better, rows.worse]), progress=True)
    won = metrics.wins(*np.split(grades, 2))
    term = Term("Accuracy", "How often the caption that most people chose has the higher grade. A tie counts half.")
    yield Trial("accuracy", term, mean_of, won, won, photos)
    won_by_score = _wins(scorer, rows.image, rows)
    yield Trial("accuracy_by_score", _BY_SCORE, mean_of, won_by_score, won_by_score, photos)


def on_lists(scorer: Scorer, rows: pd.DataFrame, lists: Mapping[str, str]) -> Iterator[Trial]:
    """`lists` says what each `kind` of pair is."""
    won = _wins(scorer, rows.image, rows)
    kinds = rows.kind.to_numpy()
    photos = rows.image.to_numpy()
    mean = Term("Accuracy", "How often the better caption scores higher, as the mean of the lists. A tie counts half.")
    yield Trial("accuracy", mean, protocols.mean_of_lists, won, pd.factorize(kinds)[0], photos)
    for kind, meaning in lists.items():
        if kind in kinds:
            inside = kinds == kind
            yield Trial(kind, Term(kind, meaning), mean_of, won[inside], won[inside], photos[inside])


def on_statements(scorer: Scorer, rows: pd.DataFrame) -> Iterator[Trial]:
    photos = rows.image.to_numpy()
    distinct = rows.image.unique()
    won = _wins(scorer, rows.image, rows)
    term = Term("Accuracy", "How often a true sentence beats a false one about the same photo.")
    yield Trial("accuracy", term, mean_of, won, won, photos)
    next_photo = dict(zip(distinct, np.roll(distinct, -1), strict=True))
    won_shuffled = _wins(scorer, rows.image.map(next_photo), rows)
    term = Term("With other photos", "The same with the photos shuffled, which shows what the wording gives away.")
    yield Trial("shuffled_accuracy", term, mean_of, won_shuffled, won_shuffled, photos)


def on_claims(scorer: Scorer, rows: pd.DataFrame) -> Iterator[Trial]:
    verdicts = verdicts_on(scorer, rows.labelled.to_list())
    judged = []
    for row, caption_verdicts in zip(rows.itertuples(), verdicts, strict=True):
        for labelled, verdict in zip(row.labelled.claims, caption_verdicts, strict=True):
            if labelled.label in ("true", "false"):
                judged.append((verdict.logit, labelled.label == "true", row.image, row.labelled.source))
    claims = pd.DataFrame(judged, columns=["logit", "true", "image", "source"]).astype({"true": float})
    parts = {"auc": (Term("AUC", _CLAIMS), claims)}
    if claims.source.nunique() > 1:
        for source, source_claims in claims.groupby("source"):
            term = Term(f"AUC on {source or 'no named source'}", "That captioner's claims alone.")
            parts[f"auc {source}"] = term, source_claims
    for key, (term, part) in parts.items():
        yield Trial(key, term, metrics.auc, part.logit.to_numpy(), part.true.to_numpy(), part.image.to_numpy())


def _logits(scorer: Scorer, images: pd.Series, captions: pd.Series) -> np.ndarray:
    return scorer.logits(images, captions, progress=True).astype(float)


def _wins(scorer: Scorer, images: pd.Series, rows: pd.DataFrame) -> np.ndarray:
    logits = _logits(scorer, pd.concat([images, images]), pd.concat([rows.better, rows.worse]))
    better, worse = np.split(logits, 2)
    return metrics.wins(better, worse)


def _order(logits: np.ndarray, ratings: np.ndarray, photos: np.ndarray) -> Trial:
    right = protocols.ordered_pairs(logits, ratings, photos)
    comparable = protocols.ordered_pairs(ratings, ratings, photos)  # The ratings order every pair that can be ordered.
    return Trial("within_photo_accuracy", _ORDER, protocols.share_of, right, comparable, np.arange(len(right)))
