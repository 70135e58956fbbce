"""The paper's grid search and ablations. Each trial trains one new head on cached features."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

import pandas as pd
from tqdm.auto import tqdm

from vqar_reward.evaluation.baseline import beside_cosine
from vqar_reward.evaluation.heldout import without_photos
from vqar_reward.fitting.corpus import Corpus
from vqar_reward.fitting.settings import VARIANTS, Settings
from vqar_reward.fitting.stages import fit, will_pretrain
from vqar_reward.reward.model import VQARReward
from vqar_reward.stats.metrics import agreement

GRID: dict[str, list] = {
    "hidden_size": [128, 256, 512],
    "contrastive_temperature": [0.03, 0.07, 0.1],
    "object_labels": [0, 8, 16, 20, 32],
}


def grid_search(base: VQARReward, corpus: Corpus, settings: Settings) -> tuple[Settings, list[dict]]:
    """The best settings on the dev split, and every trial."""
    pretrains = settings.pretraining and will_pretrain(base, corpus)
    grid = {name: values for name, values in GRID.items() if pretrains or name != "contrastive_temperature"}
    trials: list[dict] = []
    for values in tqdm(list(product(*grid.values())), desc="Grid search"):
        choice = dict(zip(grid, values, strict=True))
        reward = fit(base, corpus, replace(settings, members=1, **choice), new_heads=True)
        scores = reward.score(corpus.dev.image, corpus.dev.caption)
        trials.append(choice | agreement(scores, corpus.dev.rating.to_numpy()))
    best = min(trials, key=selection_key)
    return replace(settings, **{name: best[name] for name in grid}), trials


def selection_key(trial: dict[str, float]) -> tuple[float, float, float]:
    """Lowest is best. Rhos that agree to three decimals tie, and then MSE and AUC decide."""
    return -round(trial["spearman"], 3), round(trial["mse"], 5), -trial["auc"]


def ablate(
    corpus: Corpus,
    base: VQARReward | None = None,
    settings: Settings | None = None,
    variants: Iterable[str] = VARIANTS,
    seeds: int = 3,
) -> pd.DataFrame:
    """Test figures, with one row for each variant and seed, and one for cosine. Only the heads of `base` are unused."""
    base = VQARReward.from_pretrained() if base is None else base
    settings = settings or Settings()
    chosen = {name: replace(settings.variant(name), members=1) for name in variants}
    test, _ = without_photos(corpus.test, base.config.trained_photos)
    rows = {}
    for name, seed in tqdm(list(product(chosen, range(settings.seed, settings.seed + seeds))), desc="Ablations"):
        reward = fit(base, corpus, replace(chosen[name], seed=seed), new_heads=True)
        scorers = beside_cosine(reward, test.image, test.caption)
        rows[name, seed] = agreement(scorers["reward"], test.rating.to_numpy())
    rows["cosine", settings.seed] = agreement(scorers["cosine"], test.rating.to_numpy())
    return pd.DataFrame([{"variant": name, "seed": seed, **figures} for (name, seed), figures in rows.items()])
