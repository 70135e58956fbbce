"""Fit the probes that read a verifier's states. Each is corrected from where it stands, so few labels do no harm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from vqar_reward import ragged
from vqar_reward.claims.splitting import Claim
from vqar_reward.data.labelled_claims import Labelled, LabelledCaption, is_marked
from vqar_reward.data.pairs import flattened
from vqar_reward.data.splits import position
from vqar_reward.errors import InputError
from vqar_reward.fitting.contrasts import SYNTHETIC, Contrast
from vqar_reward.frozen.verifier import ClaimStates
from vqar_reward.reward.model import VQARReward
from vqar_reward.reward.probes import ClaimProbes, doubt_terms
from vqar_reward.runtime import batched
from vqar_reward.stats.logistic import fit_correction
from vqar_reward.text.words import normalise, word_spans

MOST_CLAIMS = 50_000  # Their words' states are held in memory, at about 70 kB a claim.
_FOLDS = 4  # `mix` learns from logits that were fitted without each claim's fold.
_CAPTIONS_AT_ONCE = 64  # that the verifier reads, between two updates of the progress bar
# Penalties on each probe's standardised weights. The first three are multiplied by the width of a state.
_CLAIM_PENALTY = 1.0
_WORD_PENALTY = 1.0
_VAGUE_PENALTY = 0.1
_TERM_PENALTY = 2.0
_TWIN_WEIGHT = 4  # A pair of twins counts this often, or real mistakes, which are many more, drown out relations.
_IS_TRUE = {"true": 1.0, "repeat": 1.0, "false": 0.0}


class Row(NamedTuple):
    """A labelled claim, as the verifier read it."""

    labelled: Labelled
    word_count: int
    caption: LabelledCaption

    @property
    def fold(self) -> int:
        """Dev photos are in none, so that no probe learns from them."""
        return int(position(self.caption.photo.key) * _FOLDS) if self.caption.split == "train" else -1

    @property
    def is_synthetic(self) -> bool:
        return self.caption.source == SYNTHETIC


def fit_probes(reward: VQARReward, labelled: Sequence[LabelledCaption], contrasts: Sequence[Contrast] = ()) -> None:
    """Train photos teach the probes. Dev photos only help to set how the probes combine, and so the probabilities."""
    captions = [*labelled, *(caption for contrast in contrasts for caption in contrast.labelled)]
    _check(captions)
    rows, batches = _read(reward, captions)
    claim_states = torch.cat([states.claims for _, states in batches])
    word_states = torch.cat([states.words for _, states in batches])
    device = reward.device
    probes: ClaimProbes = reward.probes.cpu()
    with torch.no_grad():
        if not probes.word_mean.any():  # `repeat` was fitted to these, so they are set only once.
            probes.word_mean.copy_(word_states.mean(0))
            probes.word_scale.copy_(word_states.std(0) + 1e-6)
            probes.claim_mean.copy_(claim_states.mean(0))
            probes.claim_scale.copy_(claim_states.std(0) + 1e-6)
        logits = _fit_claims(probes.claim, rows, claim_states, contrasts)
        doubts = _fit_words(probes.word, rows, word_states)
        _fit_mix(probes.mix, rows, logits, doubts)
        _fit_vague(probes.vague, rows, claim_states)
        _fit_repeats(probes.repeat, rows, torch.cat([probes.repeat_terms(*batch) for batch in batches]))
    reward.probes.to(device)
    reward.config.claim_calibration = [1.0, 0.0]


def _check(captions: Sequence[LabelledCaption]) -> None:
    if (count := sum(len(caption.claims) for caption in captions)) > MOST_CLAIMS:
        raise InputError(f"There are {count:,} labelled claims and the limit is {MOST_CLAIMS:,}. Pass a part of them.")
    for label in ("true", "false"):
        photos = set()
        for caption in captions:
            if caption.split == "train" and any(claim.label == label for claim in caption.claims):
                photos.add(caption.photo.key)
        if len(photos) < 2:
            raise InputError(
                f"The verifier needs a {label} claim about two or more training photos, and has {len(photos)}. "
                "Add to --claims, --captioned-photos or --statements."
            )


def _read(
    reward: VQARReward, captions: Sequence[LabelledCaption]
) -> tuple[list[Row], list[tuple[list[list[Claim]], ClaimStates]]]:
    """A row for each claim; and in that order, batches of each caption's claims with their states on the CPU."""
    with_claims = sorted((caption for caption in captions if caption.claims), key=lambda caption: caption.photo.key)
    rows = []
    batches = []
    for batch in batched(tqdm(with_claims, "Verifying", unit=" captions", delay=2), _CAPTIONS_AT_ONCE):
        claims = [[labelled.claim for labelled in caption.claims] for caption in batch]
        texts = [[normalise(claim.text) for claim in caption_claims] for caption_claims in claims]
        states = reward.verifier.read(*flattened([caption.photo for caption in batch], texts))
        batches.append((claims, ClaimStates(states.claims.cpu(), states.words.cpu(), states.word_counts)))
        word_counts = iter(states.word_counts)
        rows += [Row(labelled, next(word_counts), caption) for caption in batch for labelled in caption.claims]
    return rows, batches


def _fit_claims(probe: nn.Linear, rows: list[Row], claim_states: Tensor, contrasts: Sequence[Contrast]) -> Tensor:
    """A twin differs from its caption in the false detail alone, so their order teaches too."""
    index_of = {}  # by a synthetic claim's photo and text
    for index, row in enumerate(rows):
        if row.is_synthetic:
            index_of[row.caption.photo.key, row.labelled.claim.text] = index
    twins = []
    for contrast in contrasts:
        key = contrast.photo.key
        for better, worse in contrast.twins + contrast.injections:
            if (key, better) in index_of and (key, worse) in index_of:
                twins.append([index_of[key, better], index_of[key, worse]])
    pairs = torch.tensor(twins, dtype=torch.long).view(-1, 2)
    targets = torch.tensor([_IS_TRUE.get(row.labelled.label, torch.nan) for row in rows])
    return _cross_fitted(probe, claim_states, targets, rows, _CLAIM_PENALTY, pairs.repeat(_TWIN_WEIGHT, 1))


def _fit_words(probe: nn.Linear, rows: list[Row], word_states: Tensor) -> Tensor:
    targets = torch.tensor([target for row in rows for target in _word_targets(row)])
    claim_of_each_word = [row for row in rows for _ in range(row.word_count)]
    return _cross_fitted(probe, word_states, targets, claim_of_each_word, _WORD_PENALTY)


def _word_targets(row: Row) -> list[float]:
    """1 in a false phrase and 0 elsewhere. Nothing is known of an unsure claim, or of a false one with no phrase."""
    claim, label, phrases = row.labelled
    count = row.word_count
    spans = word_spans(claim.text)
    if label != "false":
        return [torch.nan if label == "unsure" else 0.0] * count
    if not phrases or len(spans) != count:
        return [torch.nan] * count
    return [float(is_marked((claim.start + start, claim.start + end), phrases)) for start, end in spans]


def _fit_mix(probe: nn.Linear, rows: list[Row], logits: Tensor, doubts: Tensor) -> None:
    """This sets the probabilities, so where there are real mistakes, synthetic ones have no say."""
    known = [index for index, row in enumerate(rows) if row.labelled.label in _IS_TRUE]
    used = [index for index in known if not rows[index].is_synthetic] or known
    terms = doubt_terms(logits, doubts, ragged.consecutive(row.word_count for row in rows))[used]
    targets = torch.tensor([_IS_TRUE[rows[index].labelled.label] for index in used])
    offsets = logits[used] + probe(terms)[:, 0]
    _add(probe, *fit_correction(terms, targets, torch.ones(len(used)), offsets, _TERM_PENALTY))


def _fit_vague(probe: nn.Linear, rows: list[Row], claim_states: Tensor) -> None:
    used = [index for index, row in enumerate(rows) if row.fold >= 0 and not row.is_synthetic]
    targets = torch.tensor([float(rows[index].labelled.label == "vague") for index in used])
    _fit_rare(probe, claim_states[used], targets, _VAGUE_PENALTY * claim_states.shape[1])


def _fit_repeats(probe: nn.Linear, rows: list[Row], terms: Tensor) -> None:
    """A first claim repeats nothing, and a false one may or may not, so only later true ones tell."""
    used = []
    for index, row in enumerate(rows):
        is_first = row.labelled is row.caption.claims[0]
        if row.labelled.label in ("true", "repeat") and not is_first and not row.is_synthetic:
            used.append(index)
    targets = torch.tensor([float(rows[index].labelled.label == "repeat") for index in used])
    _fit_rare(probe, terms[used], targets, _TERM_PENALTY)


def _fit_rare(probe: nn.Linear, features: Tensor, targets: Tensor, penalty: float) -> None:
    """Both classes weigh alike: these are rare in a captioner's text, until a reward that misses them trains it."""
    if 0 < targets.sum() < len(targets):
        weights = torch.where(targets > 0, 0.5 / targets.mean(), 0.5 / (1 - targets.mean()))
        _add(probe, *fit_correction(features, targets, weights, probe(features)[:, 0], penalty))


def _cross_fitted(
    probe: nn.Linear, features: Tensor, targets: Tensor, rows: list[Row], penalty: float, pairs: Tensor | None = None
) -> Tensor:
    """Correct `probe`, and return each row's logit from a correction that never saw its photo. NaN is no target."""
    offsets = probe(features)[:, 0]
    folds = torch.tensor([row.fold for row in rows])

    def correction(used: Tensor) -> tuple[Tensor, float]:
        weights = (used & ~targets.isnan()).float()
        used_pairs = None if pairs is None else pairs[used[pairs[:, 0]]]
        return fit_correction(features, targets.nan_to_num(), weights, offsets, penalty * features.shape[1], used_pairs)

    final = correction(folds >= 0)
    unseen = offsets.clone()
    for fold in folds.unique().tolist():
        slopes, bias = final if fold < 0 else correction((folds >= 0) & (folds != fold))
        unseen[folds == fold] += features[folds == fold] @ slopes + bias
    _add(probe, *final)
    return unseen


def _add(probe: nn.Linear, slopes: Tensor, bias: float) -> None:
    probe.weight.add_(slopes)
    probe.bias.add_(bias)
