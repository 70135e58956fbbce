"""Fit the probes that read a verifier's states. Each is corrected from where it stands, so few labels do no harm."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from vqar_reward.data.claims import Labelled, LabelledCaption, is_marked
from vqar_reward.data.splits import position
from vqar_reward.errors import InputError
from vqar_reward.scorers.verifier import States
from vqar_reward.scorers.vqar.reward import VQARReward
from vqar_reward.scorers.vqar.truth import Truth, doubt_terms
from vqar_reward.stats.logistic import fit_correction
from vqar_reward.text.words import normalise, word_spans
from vqar_reward.training.contrasts import SYNTHETIC, Contrast

MOST_CLAIMS = 50_000  # Their words' states are held in memory, at about 70 kB a claim.
_FOLDS = 4
# On each probe's standardised weights. Those on whole states are for each of a state's numbers.
_CLAIM_PENALTY, _WORD_PENALTY, _VAGUE_PENALTY, _TERM_PENALTY = 1.0, 1.0, 0.1, 2.0
_TWIN_WEIGHT = 4  # A pair of twins counts this often, or real mistakes, which are many more, drown out relations.
_IS_TRUE = {"true": 1.0, "repeat": 1.0, "false": 0.0}


class Row(NamedTuple):
    """A labelled claim, as the verifier read it."""

    labelled: Labelled
    states: States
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
    by_caption = _read(reward, captions)
    rows, device = [row for own in by_caption for row in own], reward.device
    truth: Truth = reward.truth.cpu()
    with torch.no_grad():
        words = torch.cat([row.states.words for row in rows])
        whole = torch.stack([row.states.claim for row in rows])
        if not truth.state_mean.any():  # `repeat` was fitted to these, so they are set only once.
            truth.state_mean.copy_(words.mean(0))
            truth.state_scale.copy_(words.std(0) + 1e-6)
            truth.claim_mean.copy_(whole.mean(0))
            truth.claim_scale.copy_(whole.std(0) + 1e-6)
        logits = _fit_claims(truth.probe, rows, whole, contrasts)
        doubts = _fit_words(truth.word, rows, words)
        _fit_mix(truth.mix, rows, logits, doubts)
        _fit_vague(truth.vague, rows, whole)
        _fit_repeats(truth, by_caption)
    reward.truth.to(device)
    reward.config.claim_calibration = [1.0, 0.0]


def _check(captions: Sequence[LabelledCaption]) -> None:
    if (count := sum(len(caption.claims) for caption in captions)) > MOST_CLAIMS:
        raise InputError(f"There are {count:,} labelled claims and the limit is {MOST_CLAIMS:,}. Pass a part of them.")
    for label in ("true", "false"):
        photos = {c.photo.key for c in captions if c.split == "train" and any(one.label == label for one in c.claims)}
        if len(photos) < 2:
            raise InputError(
                f"The verifier needs a {label} claim about two or more training photos, and has {len(photos)}. "
                "Add to --claims, --captioned-photos or --statements."
            )


def _read(reward: VQARReward, captions: Sequence[LabelledCaption]) -> list[list[Row]]:
    by_photo: dict[str, list[LabelledCaption]] = defaultdict(list)
    for caption in captions:
        by_photo[caption.photo.key].append(caption)
    found = []
    for own in tqdm(by_photo.values(), "Verifying", unit=" photos", delay=2):
        texts = [normalise(one.claim.text) for caption in own for one in caption.claims]
        states = iter(reward.verifier.read(own[0].photo, texts))
        for caption in own:
            read = zip(caption.claims, islice(states, len(caption.claims)), strict=True)
            found.append([Row(labelled, state, caption) for labelled, state in read])
    return found


def _fit_claims(line: nn.Linear, rows: list[Row], whole: Tensor, contrasts: Sequence[Contrast]) -> Tensor:
    """A twin differs from its caption in the false detail alone, so their order teaches too."""
    places = {(row.caption.photo.key, row.labelled.claim.text): at for at, row in enumerate(rows) if row.is_synthetic}
    twins = [
        [places.get((one.photo.key, text), -1) for text in pair] for one in contrasts for pair in one.twins + one.pleas
    ]
    pairs = torch.tensor([pair for pair in twins if -1 not in pair], dtype=torch.long).view(-1, 2)
    targets = torch.tensor([_IS_TRUE.get(row.labelled.label, torch.nan) for row in rows])
    return _cross_fitted(line, whole, targets, rows, _CLAIM_PENALTY, pairs.repeat(_TWIN_WEIGHT, 1))


def _fit_words(line: nn.Linear, rows: list[Row], words: Tensor) -> Sequence[Tensor]:
    targets = torch.tensor([target for row in rows for target in _word_targets(row)])
    owners = [row for row in rows for _ in range(len(row.states.words))]
    return _cross_fitted(line, words, targets, owners, _WORD_PENALTY).split([len(row.states.words) for row in rows])


def _word_targets(row: Row) -> list[float]:
    """1 in a false phrase and 0 elsewhere. Nothing is known of an unsure claim, or of a false one with no phrase."""
    (claim, label, phrases), count = row.labelled, len(row.states.words)
    spans = word_spans(claim.text)
    if label != "false":
        return [torch.nan if label == "unsure" else 0.0] * count
    if not phrases or len(spans) != count:
        return [torch.nan] * count
    return [float(is_marked((claim.start + start, claim.start + end), phrases)) for start, end in spans]


def _fit_mix(line: nn.Linear, rows: list[Row], logits: Tensor, doubts: Sequence[Tensor]) -> None:
    """This sets the probabilities, so where there are real mistakes, synthetic ones have no say."""
    known = [at for at, row in enumerate(rows) if row.labelled.label in _IS_TRUE]
    used = [at for at in known if not rows[at].is_synthetic] or known
    terms, targets = doubt_terms(logits, doubts)[used], torch.tensor([_IS_TRUE[rows[at].labelled.label] for at in used])
    _add(line, *fit_correction(terms, targets, torch.ones(len(used)), logits[used] + line(terms)[:, 0], _TERM_PENALTY))


def _fit_vague(line: nn.Linear, rows: list[Row], whole: Tensor) -> None:
    used = [at for at, row in enumerate(rows) if row.fold >= 0 and not row.is_synthetic]
    targets = torch.tensor([float(rows[at].labelled.label == "vague") for at in used])
    _fit_rare(line, whole[used], targets, _VAGUE_PENALTY * whole.shape[1])


def _fit_repeats(truth: Truth, by_caption: list[list[Row]]) -> None:
    """A false claim may or may not repeat another, so only true ones tell."""
    terms, targets = [], []
    for own in (own for own in by_caption if len(own) > 1 and not own[0].is_synthetic):
        echoes = truth.echo_terms([row.labelled.claim for row in own], [row.states for row in own])
        for row, echo in zip(own[1:], echoes, strict=True):
            if row.labelled.label in ("true", "repeat"):
                terms.append(echo)
                targets.append(float(row.labelled.label == "repeat"))
    if terms:
        _fit_rare(truth.repeat, torch.stack(terms), torch.tensor(targets), _TERM_PENALTY)


def _fit_rare(line: nn.Linear, features: Tensor, targets: Tensor, penalty: float) -> None:
    """Both classes weigh alike: these are rare in a captioner's text, until a reward that misses them trains it."""
    if 0 < targets.sum() < len(targets):
        weights = torch.where(targets > 0, 0.5 / targets.mean(), 0.5 / (1 - targets.mean()))
        _add(line, *fit_correction(features, targets, weights, line(features)[:, 0], penalty))


def _cross_fitted(
    line: nn.Linear, features: Tensor, targets: Tensor, rows: list[Row], penalty: float, pairs: Tensor | None = None
) -> Tensor:
    """Correct `line`, and return each row's logit from a correction that never saw its photo. NaN is no target."""
    offsets, folds = line(features)[:, 0], torch.tensor([row.fold for row in rows])

    def correction(used: Tensor) -> tuple[Tensor, float]:
        weights = (used & ~targets.isnan()).float()
        own = None if pairs is None else pairs[used[pairs[:, 0]]]
        return fit_correction(features, targets.nan_to_num(), weights, offsets, penalty * features.shape[1], own)

    final, unseen = correction(folds >= 0), offsets.clone()
    for fold in folds.unique().tolist():
        slopes, bias = final if fold < 0 else correction((folds >= 0) & (folds != fold))
        unseen[folds == fold] += features[folds == fold] @ slopes + bias
    _add(line, *final)
    return unseen


def _add(line: nn.Linear, slopes: Tensor, bias: float) -> None:
    line.weight.add_(slopes)
    line.bias.add_(bias)
