"""Train a reward on ratings, and check it against the packaged one and plain cosine."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from vqar_reward.data.labelled_claims import LabelledCaption
from vqar_reward.data.ratings import photo_keys
from vqar_reward.data.splits import SPLITS
from vqar_reward.evaluation import ordering
from vqar_reward.evaluation.baseline import beside_cosine
from vqar_reward.evaluation.claim_accuracy import ALL, evaluate_claims
from vqar_reward.fitting.calibration import remove_gate
from vqar_reward.fitting.choice_splits import about_choices, require_winners, split_by_content
from vqar_reward.fitting.corpus import Corpus
from vqar_reward.fitting.search import grid_search
from vqar_reward.fitting.settings import Settings
from vqar_reward.fitting.stages import (
    fit,
    with_chosen_heads,
    with_preferred_order,
    with_taught_grade,
    with_taught_probes,
)
from vqar_reward.report.results import to_json
from vqar_reward.reward import checkpoint
from vqar_reward.reward.model import VQARReward
from vqar_reward.stats.metrics import agreement

logger = logging.getLogger(__name__)


def train(
    corpus: Corpus, base: VQARReward | None = None, settings: Settings | None = None, *, grid: bool = False
) -> VQARReward:
    """A new, calibrated reward. Its figures on the test split are in `config.provenance["test"]`.

    Args:
        base: The reward to start from, which is left as it is. By default the packaged one; see also `build`.
        grid: First choose the hidden size, contrastive temperature and number of object labels on the dev split.
    """
    base = VQARReward.from_pretrained() if base is None else base
    settings = settings or Settings()
    trials: list[dict] = []
    if grid:
        settings, trials = grid_search(base, corpus, settings)
    reward = fit(base, corpus, settings)
    preferred = {name: _preferences(corpus, name) for name in SPLITS}
    training_pairs = pd.concat([preferred["train"], preferred["dev"]])
    if not settings.freeze_heads and len(training_pairs):
        reward = with_preferred_order(reward, training_pairs)

    rivals = {"packaged": VQARReward.from_pretrained(device=base.device).share_backbone(base)}
    if base.heads and base.name_or_path != str(checkpoint.PACKAGED):
        rivals["starting"] = base
    figures = _test_figures(reward, rivals, corpus.test)
    provenance: dict[str, Any] = {
        "started_from": base.name if base.heads else "the backbone alone",
        "splits": {name: _size(getattr(corpus, name)) for name in SPLITS},
        "settings": asdict(settings),
        "grid": trials,
        "test": figures,
    }
    if reward.config.has_grade:
        provenance["grades"] = base.config.provenance.get("grades", []) if reward.config.counts_facts else []
    if not settings.freeze_heads and len(training_pairs):
        provenance["order"] = _about_order(reward, base, preferred["test"])
    if corpus.choices is not None:
        provenance["choices"] = about_choices({"new": reward, **rivals}, corpus.choices)
    if reward.config.verifier:
        earlier = [] if settings.verifier else base.config.provenance.get("claims", [])
        provenance["claims"] = [*earlier, _about_claims(reward, corpus.claims)] if corpus.claims else earlier
    reward.config.provenance = json.loads(to_json(provenance))  # NaN has no place in a config file.
    if better := [name for name, row in figures.items() if row["spearman"] > figures["new"]["spearman"]]:
        logger.warning(
            "Warning: the new model's test rho is below that of: %s. Rate more photos, or keep the earlier model "
            "and only refit its probabilities with `vqar-reward calibrate`.",
            ", ".join(better),
        )
    return reward


def train_on_choices(choices: pd.DataFrame, base: VQARReward, settings: Settings) -> VQARReward:
    """A reward whose heads and grade have learned from what `load_choices` read. It keeps the calibration of `base`."""
    choices = split_by_content(choices)
    require_winners(choices, "train", "dev")
    is_test = choices.split == "test"
    reward = with_preferred_order(with_chosen_heads(base, choices, settings), ordering.from_choices(choices[~is_test]))
    reward.name_or_path = reward.config.name_or_path = ""
    remove_gate(reward)
    about = about_choices({"new": reward, "starting": base}, choices)
    # What `base` scored on its ratings is no longer true of these heads.
    kept = {key: value for key, value in base.config.provenance.items() if key in ("claims", "grades")}
    kept["order"] = _about_order(reward, base, ordering.from_choices(choices[is_test]))
    reward.config.provenance = json.loads(to_json(kept | {"started_from": base.name, "choices": about}))
    test = about["test"]
    if test and test["new"]["accuracy"] < test["starting"]["accuracy"]:
        logger.warning("Warning: the new model makes people's choice less often than %s. Collect more.", base.name)
    return reward


def train_verifier(claims: Sequence[LabelledCaption], base: VQARReward | None = None) -> VQARReward:
    """A strict reward whose probes have learned from what `load_claims` read. No ratings are needed.

    It starts from `base`, by default the packaged strict reward, and keeps that one's heads and calibration.
    """
    base = VQARReward.from_pretrained("strict") if base is None else base
    reward = with_taught_probes(base, claims)
    reward.name_or_path = reward.config.name_or_path = ""
    remove_gate(reward)
    about: dict[str, Any] = _about_claims(reward, claims) | {"started_from": base.name}
    if "test" in about and reward.config.verifier_languages == base.config.verifier_languages:
        before = evaluate_claims(base, _unseen_test_claims(reward, claims))["by_source"][ALL]
        about["test"] = {"starting": before} | about["test"]
        if before["auc"].value > about["test"]["new"]["auc"].value:
            logger.warning("Warning: the new verifier's test AUC is below that of %s. Label more claims.", base.name)
    reward.config.provenance["claims"] = json.loads(to_json([*base.config.provenance.get("claims", []), about]))
    return reward


def train_grade(labels: pd.DataFrame, base: VQARReward | None = None) -> VQARReward:
    """A reward whose grade and counts of facts have learned from what `load_grades` read. Its scores do not change.

    It starts from `base`, by default the packaged strict reward.
    """
    base = VQARReward.from_pretrained("strict") if base is None else base
    is_test = labels.split.groupby(photo_keys(labels)).transform("first") == "test"  # Two copies stay together.
    used = labels[~is_test]
    reward = with_taught_grade(base, used)
    reward.name_or_path = reward.config.name_or_path = ""
    remove_gate(reward)  # The captions that it was set on may have been chosen by the grade.
    about = {"photos": used.image.nunique()}
    for labeller in ("people", "model"):
        about[labeller] = int((used.labeller == labeller).sum())
    added = {
        "grades": [*base.config.provenance.get("grades", []), about],
        "order": _about_order(reward, base, ordering.from_ranks(labels[is_test])),
    }
    reward.config.provenance |= json.loads(to_json(added))
    return reward


def _preferences(corpus: Corpus, split: str) -> pd.DataFrame:
    pairs = [ordering.from_ratings(getattr(corpus, split))]
    if corpus.choices is not None:
        pairs.append(ordering.from_choices(corpus.choices[corpus.choices.split == split]))
    return pd.concat(pairs)


def _about_order(reward: VQARReward, base: VQARReward, test: pd.DataFrame) -> dict[str, Any]:
    """How often each grade puts two test captions in readers' order, on photos that none of them trained on."""
    rivals = {"starting": base}
    if base.name_or_path in (str(checkpoint.PACKAGED), str(checkpoint.PACKAGED_STRICT)):
        rivals = {"packaged": base}
    else:
        rivals["packaged"] = _packaged_like(reward)
    if not base.heads:  # It is the backbone alone, and cannot score.
        del rivals["starting"]
    seen = {key for model in (reward, *rivals.values()) for key in model.config.trained_photos}
    is_seen = photo_keys(test).isin(seen) | photo_keys(test.assign(image=test.rival_image)).isin(seen)
    test = test[~is_seen & (test.share != 0.5)]
    if test.empty:
        return {}
    accuracy, leads = ordering.agreement_on_order({"new": reward, **rivals, "cosine": reward.baseline()}, test)
    return {"pairs": len(test), "accuracy": accuracy, "leads": leads["new"]}


def _packaged_like(reward: VQARReward) -> VQARReward:
    """The strict one if `reward` has its verifier, which is then loaded once; and otherwise the fast one."""
    strict = VQARReward.from_pretrained("strict", device=reward.device)
    if reward.config.verifier != strict.config.verifier:
        return VQARReward.from_pretrained(device=reward.device).share_backbone(reward)
    strict.frozen.use(reward.verifier)
    return strict.share_backbone(reward)


def _about_claims(reward: VQARReward, claims: Sequence[LabelledCaption]) -> dict[str, Any]:
    """For the model card: how many claims it learned from, who labelled them, and how it does on the test split."""
    used = [caption for caption in claims if caption.split != "test"]
    about: dict[str, Any] = {"photos": len({caption.photo.key for caption in used})}
    for labeller in ("people", "model"):
        labels = [claim.label for caption in used if caption.labeller == labeller for claim in caption.claims]
        about[labeller] = sum(label != "unsure" for label in labels)
    test = _unseen_test_claims(reward, claims)
    if {"true", "false"} <= {claim.label for caption in test for claim in caption.claims}:
        about["test"] = {"new": evaluate_claims(reward, test)["by_source"][ALL]}
    return about


def _unseen_test_claims(reward: VQARReward, claims: Sequence[LabelledCaption]) -> list[LabelledCaption]:
    trained_on = set(reward.config.trained_photos)
    return [caption for caption in claims if caption.split == "test" and caption.photo.key not in trained_on]


def _test_figures(reward: VQARReward, rivals: dict[str, VQARReward], test: pd.DataFrame) -> dict[str, dict]:
    """All scorers meet the same photos: those that none of them trained on."""
    seen = photo_keys(test).isin({key for model in (reward, *rivals.values()) for key in model.config.trained_photos})
    if seen.any():
        logger.warning("Left out %d test photos that a compared model trained on.", test.image[seen].nunique())
    if seen.all():
        return {}
    test = test[~seen]
    new_scores = beside_cosine(reward, test.image, test.caption)
    others = {name: rival.score(test.image, test.caption, progress=True) for name, rival in rivals.items()}
    scorers = {"new": new_scores["reward"], **others, "cosine": new_scores["cosine"]}
    return {name: agreement(scores, test.rating.to_numpy()) for name, scores in scorers.items()}


def _size(ratings: pd.DataFrame) -> dict[str, int]:
    return {"photos": ratings.image.nunique(), "pairs": len(ratings)}
