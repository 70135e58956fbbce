"""Every protocol on one reward, beside its backbone's cosine."""

from pathlib import Path
from typing import Any

import pandas as pd

from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.pascal50s import load_pascal50s
from vqar_reward.data.ratings import accepted_captions, load_split
from vqar_reward.data.sources import SourceLike
from vqar_reward.evaluation import protocols
from vqar_reward.evaluation.baseline import beside_cosine, cosine_for
from vqar_reward.evaluation.heldout import without_photos
from vqar_reward.evaluation.page import write_page
from vqar_reward.evaluation.perturbations import perturb
from vqar_reward.files import reserve_results, whole_folder
from vqar_reward.report.results import to_json, versions
from vqar_reward.scorers.base import Scorer
from vqar_reward.stats import metrics

FORMAT_VERSION = 2  # It added `mean_gap` and `kept_pairs`.


def evaluate(
    reward: Scorer,
    ratings: SourceLike,
    output: str | Path | None = None,
    *,
    images: str | Path | None = None,
    pascal50s: str | Path | None = None,
    perturbed: int = 200,
) -> dict[str, Any]:
    """Measure any scorer on the rated photos that it never trained on, beside cosine.

    Args:
        ratings: A table, or a Flickr8k folder, whose test split is used along with its expert grades.
        output: A folder for `metrics.json`, which holds the returned figures, and `report.html`.
        pascal50s: The folder of Pascal-50S, to add it.
        perturbed: The most captions to edit for each kind of perturbation. 0 leaves them out, as does a scorer
            that cannot tag photos.
    """
    if output is not None:
        reserve_results(Path(output), ["report.html"], [ratings], "metrics.json", "spearman")
    rated, left_out = without_photos(load_split(ratings, "test", images), reward.calibration.trained_photos)
    preferences, perturbed = None, perturbed if reward.can("tag") else 0
    if pascal50s is not None:
        preferences, _ = without_photos(load_pascal50s(pascal50s), reward.calibration.trained_photos)

    scorers = beside_cosine(reward, rated.image, rated.caption)
    cuts = {"reward": reward.calibration.thresholds, "cosine": cosine_for(reward).calibration.thresholds}
    results: dict[str, Any] = {
        **metrics.agreement(scorers["reward"], rated.rating.to_numpy()),
        "format_version": FORMAT_VERSION,
        "model": reward.description,
        "versions": versions(),
        "pairs": len(rated),
        "photos": rated.image.nunique(),
        "left_out_photos": left_out,
        "thresholds": cuts,
        "kept_pairs": {"ratings": protocols.kept_pairs(scorers, cuts)},
        "ratings": protocols.on_ratings(scorers, rated)
        | protocols.at_thresholds(scorers, cuts, rated.rating.to_numpy() > 0.5, rated.image),
    }
    if Flickr8k.is_at(Path(ratings)) and not (graded := load_grades(Path(ratings), rated)).empty:
        scores = beside_cosine(reward, graded.image, graded.caption)
        filtering = protocols.at_thresholds(scores, cuts, protocols.experts_accept(graded), graded.image)
        results["experts"] = protocols.on_grades(scores, graded) | filtering
        results["kept_pairs"]["experts"] = protocols.kept_pairs(scores, cuts)
    if perturbed and (accepted := accepted_captions(rated)):
        results["perturbations"] = perturb(reward, accepted, perturbed)
    if preferences is not None:
        better, worse = (beside_cosine(reward, preferences.image, preferences[side]) for side in ("better", "worse"))
        results["pascal50s"] = protocols.on_preferences(better, worse, preferences)
        if perturbed:
            correct = preferences[preferences.kind == "HC"].melt("image", ["better", "worse"], value_name="caption")
            results["pascal50s_perturbations"] = perturb(reward, accepted_captions(correct.assign(rating=1)), perturbed)

    if output is not None:
        with whole_folder(Path(output), "metrics.json") as draft:
            (draft / "metrics.json").write_text(to_json(results, indent=2))
            write_page(draft / "report.html", results, rated, scorers)
    return results


def load_grades(flickr8k: Path, rated: pd.DataFrame) -> pd.DataFrame:
    """The expert grades of the photos in `rated`."""
    graded = Flickr8k(flickr8k).expert_grades()
    return graded[graded.image.isin(rated.image)]
