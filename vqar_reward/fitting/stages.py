"""The two stages of training: `build` learns from captions, and `fit` learns from ratings."""

import copy
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from vqar_reward.data.images import Photo
from vqar_reward.data.labelled_claims import LabelledCaption
from vqar_reward.data.pairs import as_pairs
from vqar_reward.data.photo_sets import Example
from vqar_reward.data.ratings import photo_keys
from vqar_reward.data.splits import split_of
from vqar_reward.errors import InputError
from vqar_reward.fitting.calibration import calibrate
from vqar_reward.fitting.contrasts import Contrast, find_contrasts
from vqar_reward.fitting.corpus import Corpus, all_captions
from vqar_reward.fitting.fit_form import fit_form
from vqar_reward.fitting.fit_grade import fit_to_labels, fit_to_preferences
from vqar_reward.fitting.fit_heads import (
    Choices,
    Preferences,
    Rated,
    fit_head,
    fit_head_to_choices,
    start_head,
    vote_weights,
)
from vqar_reward.fitting.fit_probes import fit_probes
from vqar_reward.fitting.fit_studies import correct_heads
from vqar_reward.fitting.fit_truth_bonus import fit_truth_weight
from vqar_reward.fitting.negatives import exploit_negatives, false_negatives
from vqar_reward.fitting.pretrain import describe, fit_word_support, pretrain
from vqar_reward.fitting.settings import Settings
from vqar_reward.frozen.backbone import Backbone
from vqar_reward.frozen.verifier import Verifier
from vqar_reward.reward.alignment import Evidence, word_prompt
from vqar_reward.reward.config import DEFAULT_BACKBONE, TERMS, VQARConfig
from vqar_reward.reward.model import VQARReward
from vqar_reward.runtime import choose_device, encoder_dtype
from vqar_reward.text.language import ENGLISH, language_of
from vqar_reward.text.vocabulary import build_vocabulary
from vqar_reward.text.words import normalise

logger = logging.getLogger(__name__)

VOCABULARY_SIZE = 2000  # Each word's vector is stored in the reward, so this bounds its size.
_CLAIMS_OF_A_LANGUAGE = 200  # From so many labelled ones, a verifier is let check it.
_WEIGHING_CONTRAST = 4  # Every fourth is kept from the probes, and sets how much their verdicts weigh.


def build(
    corpus: Corpus,
    backbone: str = DEFAULT_BACKBONE,
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    feature_cache: str | Path | None = None,
) -> VQARReward:
    """A start for `train` on any SigLIP backbone: a vocabulary and a form critic, but no heads yet."""
    settings = settings or Settings()
    examples = corpus.captioned or corpus.accepted
    texts = corpus.texts
    if not corpus.captioned:  # Those photos' captions would be among the texts already.
        texts = texts + [text for text in all_captions(examples) if text]
    vocabulary, nouns = build_vocabulary(texts, VOCABULARY_SIZE)
    if len(examples) < 2 or not vocabulary:
        raise InputError("A new reward needs sound captions of two or more photos. Pass --captioned-photos.")
    siglip = Backbone(backbone, None, choose_device(device), encoder_dtype(dtype), feature_cache)
    config = VQARConfig(
        backbone=siglip.name,
        backbone_revision=siglip.revision,
        width=siglip.width,
        vocabulary=vocabulary,
        nouns=nouns,
        members=0,
        trained_photos=sorted({example.photo.key for example in examples}),
    )
    with _seeded(settings.seed):
        reward = _with_config(config, siglip)
        photos, captions, owners = _encode(siglip, examples)
        words = siglip.texts([word_prompt(word) for word in vocabulary], "Encoding the vocabulary")
        describe(reward.alignment, photos, captions, words)
        fit_word_support(reward.alignment, vocabulary, photos, all_captions(examples), owners)
        fit_form(reward, texts, settings.form_steps, settings.seed)
    return reward


def with_new_form(base: VQARReward, corpus: Corpus, settings: Settings) -> VQARReward:
    """A copy of `base` whose form critic has trained further on the corpus's sound texts."""
    with _seeded(settings.seed):
        reward = _copy(base)
        reward.name_or_path = base.name_or_path
        fit_form(reward, corpus.texts, settings.form_steps, settings.seed)
    return reward


def fit(base: VQARReward, corpus: Corpus, settings: Settings, new_heads: bool = False) -> VQARReward:
    """A calibrated reward that starts from `base`, which is left as it is.

    The heads carry on from `base`'s, unless `new_heads` is set or `settings` ask for another architecture. A strict
    reward keeps its probes, which the corpus's claims correct, and their weight, unless `settings` name a verifier.
    """
    if settings.freeze_heads and not base.heads:
        raise InputError("A new reward has no heads to freeze. Leave out --freeze-heads.")
    if settings.freeze_heads and corpus.choices is not None:
        raise InputError("Choices teach the heads. Leave out --freeze-heads or --choices.")
    # A verifier that cannot be loaded should fail before the work.
    options = {"question": base.config.verifier_question, "depth": base.config.verifier_depth, **base.backbone.options}
    verifier = Verifier(settings.verifier, None, base.device, **options) if settings.verifier else None
    with _seeded(settings.seed):
        reward = _copy(base) if settings.freeze_heads else _with_fitted_heads(base, corpus, settings, new_heads)
        if verifier:
            reward = _with_verifier(reward, verifier, corpus, settings.verifier_photos)
        elif corpus.claims:
            reward = with_taught_probes(reward, corpus.claims)
    reward.config.update({"logit_scale": 1.0, "logit_bias": 0.0, "provenance": {}, "_name_or_path": ""})
    reward.name_or_path = ""
    calibrate(reward, corpus.dev, needs_thresholds=False)
    reward.config.provenance.clear()  # This first calibration is part of training, not a change to report.
    return reward


def _with_fitted_heads(base: VQARReward, corpus: Corpus, settings: Settings, new_heads: bool) -> VQARReward:
    architecture = _architecture(settings)
    new_heads = new_heads or not settings.pretraining or not base.heads
    base_architecture = {name: getattr(base.config, name) for name in architecture}
    differing = {name: value for name, value in base_architecture.items() if value != architecture[name]}
    if differing and not new_heads:
        new_heads = True
        logger.warning(
            "Warning: the heads start anew, because these settings differ in shape from %s, which has %s. "
            "To carry on from its heads, pass the same.",
            base.name,
            ", ".join(f"--{name.replace('_', '-')} {value}" for name, value in differing.items()),
        )

    reward = _copy(base, architecture, anew=("heads",) if new_heads else ())
    _record(reward, {*photo_keys(corpus.train), *(example.photo.key for example in corpus.captioned)})
    if not settings.pretraining:
        torch.nn.init.eye_(reward.alignment.photo_to_caption)
    elif will_pretrain(base, corpus):
        vectors = _encode(reward.backbone, corpus.captioned or corpus.accepted)
        pretrain(reward.alignment, *vectors, settings.contrastive_temperature)

    train = _rated(reward, corpus.train, settings.eighths)
    dev = _rated(reward, corpus.dev)
    negatives = _negatives(reward, corpus, settings.negatives)
    choices = None if corpus.choices is None else _chosen(reward, corpus.choices, "train")
    for head in tqdm(reward.heads, desc="Training heads", delay=2, leave=False):
        if new_heads:
            start_head(head, train, reward.config.terms)
        fit_head(head, reward.alignment.word_vectors, train, dev, negatives, settings, choices)
    return reward


def with_chosen_heads(base: VQARReward, choices: pd.DataFrame, settings: Settings) -> VQARReward:
    """A copy of `base` whose heads have gone on to learn from people's choices alone."""
    with _seeded(settings.seed):
        reward = _copy(base)
        train = _chosen(reward, choices, "train")
        dev = _chosen(reward, choices, "dev")
        for head in tqdm(reward.heads, desc="Training heads", delay=2, leave=False):
            fit_head_to_choices(head, reward.alignment.word_vectors, train, dev, settings)
    return reward


def _with_verifier(base: VQARReward, verifier: Verifier, corpus: Corpus, photos: int) -> VQARReward:
    named: dict[str, Any] = {
        "verifier": verifier.name,
        "verifier_revision": verifier.revision,
        "verifier_width": verifier.width,
    }
    # A grade reads the states of the model that it was fitted on.
    ungraded = {"has_grade": False, "counts_facts": False}
    named["verifier_languages"] = [ENGLISH]  # Its probes learn from captions that were falsified by English rules.
    reward = _copy(base, named | ungraded, anew=("probes", "truth_bonus"), verifier=verifier)
    contrasts = find_contrasts(corpus.captioned or corpus.accepted, corpus.statements, photos)
    _record(reward, {contrast.photo.key for contrast in contrasts})
    for_probes = [contrast for index, contrast in enumerate(contrasts) if index % _WEIGHING_CONTRAST != 0]
    _teach(reward, corpus.claims, for_probes)
    fit_truth_weight(reward, contrasts[::_WEIGHING_CONTRAST], corpus.dev)
    return reward


def with_taught_probes(base: VQARReward, claims: Sequence[LabelledCaption]) -> VQARReward:
    """A copy of the strict reward `base`, whose probes have gone on to learn from labelled claims."""
    if not base.config.verifier:
        raise InputError(f"Labelled claims teach a verifier, and {base.name} has none. Start from --model strict.")
    reward = _copy(base)
    reward.config.provenance.pop("order", None)  # The grade reads the probes, so that figure no longer holds.
    _teach(reward, claims)
    return reward


def with_studies(base: VQARReward, corpus: Corpus, studies: pd.DataFrame, settings: Settings) -> VQARReward:
    """A calibrated copy of `base` whose score has also learned from `studies`, which `load_studies` read.

    Their training photos correct the heads, and their dev photos a strict reward's bonus.
    """
    splits = studies.image.map(split_of)
    used = studies[splits != "test"]
    reward = _copy(base)
    correct_heads(reward, studies[splits == "train"], corpus.dev)
    if reward.config.verifier:
        contrasts = find_contrasts(corpus.captioned or corpus.accepted, corpus.statements, settings.verifier_photos)
        fit_truth_weight(reward, contrasts[::_WEIGHING_CONTRAST], corpus.dev, studies[splits == "dev"])
    calibrate(reward, corpus.dev, needs_thresholds=False)
    _record(reward, set(photo_keys(used)) - set(reward.config.calibration_photos))
    outdated = "test", "recalibration", "order"
    reward.config.provenance = {key: value for key, value in base.config.provenance.items() if key not in outdated}
    reward.config.provenance["studies"] = {
        "pairs": len(used),
        "photos": used.image.nunique(),
        "sets": sorted({*used.set}),
    }
    return reward


def with_preferred_order(base: VQARReward, pairs: pd.DataFrame) -> VQARReward:
    """A copy of `base` whose grade has gone on to learn from pairs, as `ordering` makes them."""
    reward = _copy(base, {"has_grade": True})
    fit_to_preferences(reward, pairs)
    return reward


def with_taught_grade(base: VQARReward, labels: pd.DataFrame) -> VQARReward:
    """A copy of `base` whose grade has gone on to learn from graded captions."""
    reward = _copy(base, {"has_grade": True})
    fit_to_labels(reward, labels)
    _record(reward, set(photo_keys(labels)))
    return reward


def _teach(reward: VQARReward, claims: Sequence[LabelledCaption], contrasts: Sequence[Contrast] = ()) -> None:
    used = [caption for caption in claims if caption.split != "test"]
    fit_probes(reward, used, contrasts)
    if (known := reward.config.verifier_languages) is not None:
        counts = Counter(language_of(caption.caption) for caption in used for _ in caption.claims)
        learned = {language for language, count in counts.items() if count >= _CLAIMS_OF_A_LANGUAGE}
        reward.config.verifier_languages = sorted(learned.union(known))
    _record(reward, {caption.photo.key for caption in used})


def will_pretrain(base: VQARReward, corpus: Corpus) -> bool:
    """A trained reward keeps its pretraining unless there are captioned photos to redo it on."""
    return bool(corpus.captioned) or not base.heads


def _architecture(settings: Settings) -> dict[str, Any]:
    names = "members", "hidden_size", "object_labels", "attention", "bilinear"
    shared = {name: getattr(settings, name) for name in names}
    return shared | {"terms": list(TERMS) if settings.terms is None else settings.terms}


def _copy(
    base: VQARReward,
    changes: dict[str, Any] | None = None,
    anew: Collection[str] = (),
    verifier: Verifier | None = None,
) -> VQARReward:
    """With `changes` to its config. The parts named in `anew` start untrained."""
    config = copy.deepcopy(base.config)
    config.update(changes or {})
    reward = _with_config(config, base.backbone)
    copies = dict(base.frozen.copies)
    if verifier:  # A saved copy is of the verifier that this one replaces.
        copies.pop(verifier.role, None)
    reward.frozen = replace(base.frozen, copies=copies, loaded={Backbone.role: base.backbone})
    if config.verifier:
        reward.frozen.use(verifier or base.verifier)
    for name, part in base.named_children():
        if name not in anew and hasattr(reward, name):
            reward.get_submodule(name).load_state_dict(part.state_dict())
    return reward


def _record(reward: VQARReward, learned_from: set[str]) -> None:
    config = reward.config
    config.trained_photos = sorted(learned_from.union(config.trained_photos))
    config.calibration_photos = sorted(set(config.calibration_photos) - learned_from)


def _with_config(config: VQARConfig, backbone: Backbone) -> VQARReward:
    reward = VQARReward(config).to(backbone.device).eval()
    reward.frozen.use(backbone)
    return reward


def _encode(backbone: Backbone, examples: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """Photo vectors, caption vectors, and each caption's photo."""
    photos = backbone.photos([example.photo for example in examples], "Encoding photos")
    captions = backbone.texts(all_captions(examples), "Encoding captions")
    return photos, captions, torch.repeat_interleave(torch.tensor([len(example.captions) for example in examples]))


def _evidence(reward: VQARReward, photos: Sequence[Photo], texts: Sequence[str]) -> Evidence:
    chunks = [reward.alignment(*chunk) for chunk in reward.backbone.pairs(photos, texts, progress=True)]
    return Evidence(*map(torch.cat, zip(*chunks, strict=True)))


def _rated(reward: VQARReward, ratings: pd.DataFrame, eighths: bool = False) -> Rated:
    evidence = _evidence(reward, *as_pairs(ratings.image, ratings.caption.map(normalise)))
    shares = evidence.terms.new_tensor(ratings.rating.to_list())
    votes = evidence.terms.new_tensor(ratings.votes.to_list())
    if eighths:
        shares = (shares * 8).round() / 8
    return Rated(evidence, shares, torch.tensor(ratings.image.factorize()[0]), vote_weights(votes))


def _chosen(reward: VQARReward, choices: pd.DataFrame, split: str) -> Choices:
    """The reward records their photos, and is not measured on them later."""
    rows = choices[choices.split == split]
    _record(reward, set(rows.key))
    caption = _evidence(reward, *as_pairs(rows.image, rows.caption.map(normalise)))
    rival = _evidence(reward, *as_pairs(rows.image, rows.rival.map(normalise)))
    shares = caption.terms.new_tensor(rows.share.to_list())
    votes = caption.terms.new_tensor(rows.votes.to_list())
    return Choices(caption, rival, shares, vote_weights(votes))


def _negatives(reward: VQARReward, corpus: Corpus, count: int) -> Preferences | None:
    nouns = reward.nouns()
    accepted = corpus.accepted
    negatives = false_negatives(corpus.captioned or accepted, nouns, count)
    if count:
        negatives += exploit_negatives(corpus.exploits, corpus.captioned + accepted)
    if not negatives:
        return None
    photos, better, worse = zip(*negatives, strict=True)
    return Preferences(_evidence(reward, photos, better), _evidence(reward, photos, worse))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield
