"""Every protocol on one reward or several, each beside its backbone's cosine."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.pascal50s import load_pascal50s
from vqar_reward.data.ratings import accepted_captions, load_split
from vqar_reward.data.sources import SourceLike
from vqar_reward.errors import InputError
from vqar_reward.evaluation import protocols
from vqar_reward.evaluation.baseline import cosine_for, exact_scores
from vqar_reward.evaluation.evaluation_report import write_page
from vqar_reward.evaluation.heldout import without_photos
from vqar_reward.evaluation.perturbations import perturb
from vqar_reward.evaluation.side_by_side import Sections, paired_differences, trained_photos
from vqar_reward.files import reserve_results, whole_folder
from vqar_reward.report.results import to_json, versions
from vqar_reward.scorers.capabilities import Tagger
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats import metrics

FORMAT_VERSION = 3  # The second added `mean_gap` and `kept_pairs`, and the third `models` and `differences`.


class _Sets(NamedTuple):
    """What people said, of photos that no measured reward trained on."""

    rated: pd.DataFrame
    left_out_photos: int
    graded: pd.DataFrame  # by Flickr8k's experts, or empty
    preferences: pd.DataFrame  # of Pascal-50S, or empty


class _Scored(NamedTuple):
    """What one scorer makes of them."""

    scores: dict[str, np.ndarray]  # for "ratings", "experts", and the "better" and "worse" captions of Pascal-50S
    thresholds: Mapping[str, float]


def evaluate(
    reward: Scorer | Mapping[str, Scorer],
    ratings: SourceLike,
    output: str | Path | None = None,
    *,
    images: str | Path | None = None,
    pascal50s: str | Path | None = None,
    perturbed: int = 200,
) -> dict[str, Any]:
    """Measure any scorer on the rated photos that it never trained on, beside cosine.

    Args:
        reward: One scorer, or several by name. Several meet the same photos. The results are then the first one's,
            with each one's in `models`, and the paired `differences` of every two.
        ratings: A table, or a Flickr8k folder, whose test split is used along with its expert grades.
        output: A folder for `metrics.json`, which holds the returned figures, and `report.html`.
        pascal50s: The folder of Pascal-50S, to add it.
        perturbed: The most captions to edit for each kind of perturbation. 0 leaves them out, as does a scorer
            that cannot tag photos.
    """
    if output is not None:
        reserve_results(Path(output), ["report.html"], [ratings], "metrics.json", "spearman")
    rewards = reward if isinstance(reward, Mapping) else {"reward": reward}
    if not rewards:
        raise InputError("Pass a scorer, or several by name, such as {'fast': load_reward('fast')}.")
    sets = _load_sets(ratings, images, pascal50s, trained_photos(rewards.values()))
    scored = {
        name: {"reward": _score(scorer, sets), "cosine": _score(cosine_for(scorer), sets)}
        for name, scorer in rewards.items()
    }
    models = {name: _results(scorer, scored[name], sets, perturbed) for name, scorer in rewards.items()}
    results = next(iter(models.values()))
    if len(models) > 1:
        alone = {name: with_cosine["reward"] for name, with_cosine in scored.items()}
        results = results | {"models": models, "differences": paired_differences(alone, partial(_agreement, sets))}

    if output is not None:
        with whole_folder(Path(output), "metrics.json") as draft:
            (draft / "metrics.json").write_text(to_json(results, indent=2))
            scores = {name: _scores_on("ratings", with_cosine) for name, with_cosine in scored.items()}
            write_page(draft / "report.html", results, sets.rated, scores)
    return results


def load_expert_grades(flickr8k: Path, rated: pd.DataFrame) -> pd.DataFrame:
    """The expert grades of the photos in `rated`."""
    graded = Flickr8k(flickr8k).expert_grades()
    return graded[graded.image.isin(rated.image)]


def _load_sets(
    ratings: SourceLike, images: str | Path | None, pascal50s: str | Path | None, trained_on: set[str]
) -> _Sets:
    rated, left_out = without_photos(load_split(ratings, "test", images), trained_on)
    graded = load_expert_grades(Path(ratings), rated) if Flickr8k.is_at(Path(ratings)) else pd.DataFrame()
    preferences = pd.DataFrame()
    if pascal50s is not None:
        preferences, _ = without_photos(load_pascal50s(pascal50s), trained_on)
    return _Sets(rated, left_out, graded, preferences)


def _score(scorer: Scorer, sets: _Sets) -> _Scored:
    scores = {"ratings": exact_scores(scorer, sets.rated.image, sets.rated.caption)}
    if not sets.graded.empty:
        scores["experts"] = exact_scores(scorer, sets.graded.image, sets.graded.caption)
    if not sets.preferences.empty:
        for side in ("better", "worse"):
            scores[side] = exact_scores(scorer, sets.preferences.image, sets.preferences[side])
    return _Scored(scores, scorer.calibration.thresholds)


def _scores_on(part: str, scorers: Mapping[str, _Scored]) -> protocols.Scorers:
    return {name: scored.scores[part] for name, scored in scorers.items()}


def _agreement(sets: _Sets, scorers: Mapping[str, _Scored]) -> Sections:
    """Of two scorers with people, on each of the sets."""
    rated, _, graded, preferences = sets
    cuts = {name: scored.thresholds for name, scored in scorers.items()}
    scores = _scores_on("ratings", scorers)
    filtering = protocols.at_thresholds(scores, cuts, rated.rating.to_numpy() > 0.5, rated.image)
    sections = {"ratings": protocols.on_ratings(scores, rated) | filtering}
    if not graded.empty:
        scores = _scores_on("experts", scorers)
        filtering = protocols.at_thresholds(scores, cuts, protocols.experts_accept(graded), graded.image)
        sections["experts"] = protocols.on_grades(scores, graded) | filtering
    if not preferences.empty:
        better, worse = _scores_on("better", scorers), _scores_on("worse", scorers)
        sections["pascal50s"] = protocols.on_preferences(better, worse, preferences)
    return sections


def _results(reward: Scorer, with_cosine: Mapping[str, _Scored], sets: _Sets, perturbed: int) -> dict[str, Any]:
    sections = _agreement(sets, with_cosine)
    cuts = {name: scored.thresholds for name, scored in with_cosine.items()}
    filtered = [part for part in ("ratings", "experts") if part in sections]
    return {
        **metrics.agreement(with_cosine["reward"].scores["ratings"], sets.rated.rating.to_numpy()),
        "format_version": FORMAT_VERSION,
        "model": reward.description,
        "versions": versions(),
        "pairs": len(sets.rated),
        "photos": sets.rated.image.nunique(),
        "left_out_photos": sets.left_out_photos,
        "thresholds": cuts,
        "kept_pairs": {part: protocols.kept_pairs(_scores_on(part, with_cosine), cuts) for part in filtered},
        **sections,
        **(_perturbations(reward, sets, perturbed) if perturbed and isinstance(reward, Tagger) else {}),
    }


def _perturbations(reward: Scorer, sets: _Sets, limit: int) -> dict[str, Any]:
    sections = {}
    if accepted := accepted_captions(sets.rated):
        sections["perturbations"] = perturb(reward, accepted, limit)
    if not sets.preferences.empty:
        both_correct = sets.preferences[sets.preferences.kind == "HC"]
        correct = both_correct.melt("image", ["better", "worse"], value_name="caption")
        sections["pascal50s_perturbations"] = perturb(reward, accepted_captions(correct.assign(rating=1)), limit)
    return sections
