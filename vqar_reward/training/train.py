"""Train a reward on ratings, and check it against the packaged one and plain cosine."""

import json
import logging
from dataclasses import asdict

import pandas as pd

from vqar_reward.data.ratings import photo_keys
from vqar_reward.data.splits import SPLITS
from vqar_reward.evaluation.baseline import beside_cosine
from vqar_reward.report.results import to_json
from vqar_reward.scorers.vqar import stored
from vqar_reward.scorers.vqar.reward import VQARReward
from vqar_reward.stats.metrics import agreement
from vqar_reward.training.corpus import Corpus
from vqar_reward.training.search import grid_search
from vqar_reward.training.settings import Settings
from vqar_reward.training.stages import fit

logger = logging.getLogger(__name__)


def train(
    corpus: Corpus, base: VQARReward | None = None, settings: Settings | None = None, *, grid: bool = False
) -> VQARReward:
    """A new, calibrated reward. Its figures on the test split are in `config.provenance["test"]`.

    Args:
        base: The reward to start from, which is left as it is. By default the packaged one; see also `build`.
        grid: First choose the hidden size, contrastive temperature and number of object labels on the dev split.
    """
    base, settings = VQARReward.from_pretrained() if base is None else base, settings or Settings()
    trials: list[dict] = []
    if grid:
        settings, trials = grid_search(base, corpus, settings)
    reward = fit(base, corpus, settings)

    rivals = {"packaged": VQARReward.from_pretrained(device=base.device).share_backbone(base)}
    if base.heads and base.name_or_path != str(stored.PACKAGED):
        rivals["starting"] = base
    figures = _test_figures(reward, rivals, corpus.test)
    provenance = {
        "started_from": base.name if base.heads else "the backbone alone",
        "splits": {name: _size(getattr(corpus, name)) for name in SPLITS},
        "settings": asdict(settings),
        "grid": trials,
        "test": figures,
    }
    reward.config.provenance = json.loads(to_json(provenance))  # NaN has no place in a config file.
    if better := [name for name, row in figures.items() if row["spearman"] > figures["new"]["spearman"]]:
        logger.warning(
            "Warning: the new model's test rho is below that of: %s. Rate more photos, or keep the earlier model "
            "and only refit its probabilities with `vqar-reward calibrate`.",
            ", ".join(better),
        )
    return reward


def _test_figures(reward: VQARReward, rivals: dict[str, VQARReward], test: pd.DataFrame) -> dict[str, dict]:
    """All scorers meet the same photos: those that none of them trained on."""
    seen = photo_keys(test).isin({key for model in (reward, *rivals.values()) for key in model.config.trained_photos})
    if seen.any():
        logger.warning("Left out %d test photos that a compared model trained on.", test.image[seen].nunique())
    if seen.all():
        return {}
    test = test[~seen]
    own = beside_cosine(reward, test.image, test.caption)
    others = {name: rival.score(test.image, test.caption, progress=True) for name, rival in rivals.items()}
    scorers = {"new": own["reward"], **others, "cosine": own["cosine"]}
    return {name: agreement(scores, test.rating.to_numpy()) for name, scores in scorers.items()}


def _size(ratings: pd.DataFrame) -> dict[str, int]:
    return {"photos": ratings.image.nunique(), "pairs": len(ratings)}
