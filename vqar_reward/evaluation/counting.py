"""How many true and false facts and claims some captions hold, by a verifier's count."""

import logging
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from vqar_reward.claims.splitting import count_claims
from vqar_reward.claims.verdicts import Verdict, labels_of, shares
from vqar_reward.data.images import Photo
from vqar_reward.data.labelled_claims import LabelledCaption
from vqar_reward.data.pairs import each_pair
from vqar_reward.errors import InputError
from vqar_reward.report.document import Term, counted
from vqar_reward.reward.model import VQARReward
from vqar_reward.runtime import batched
from vqar_reward.scorers.claim_verifier import as_verifier
from vqar_reward.scorers.scorer import AT_ONCE, Scorer
from vqar_reward.stats.corrected import corrected_count
from vqar_reward.stats.intervals import MIN_PHOTOS, Interval
from vqar_reward.text.health import repeats_a_phrase, without_cut_ending
from vqar_reward.text.sentences import Span

logger = logging.getLogger(__name__)

# Unchecked captions may move the mean of false claims by this share of it, or by this many claims.
_SLIGHT_SHARE = 0.25
_SLIGHT_COUNT = 0.05

FACT_TERMS = {
    "true_facts": Term("True facts", "Distinct, specific things that a caption tells rightly, as estimated."),
    "false_facts": Term("False facts", "Things in it that are wrong or absent, as estimated."),
    "filler": Term("Filler", "The share of its words that tell nothing about the photo, as estimated."),
}
TERMS = FACT_TERMS | {
    "true_claims": Term("True claims", "Sentences and clauses in a caption. Vague ones and repeats do not count."),
    "false_claims": Term("False claims", "In a caption. Each claim counts by its probability."),
    "doubted": Term("Doubted captions", "The share with a claim that the verifier takes to be false."),
    "cut_off": Term("Cut off", "The share of captions whose last sentence is unfinished. It is checked as it is."),
    "loops": Term("Loops", "The share that repeat a phrase or a sentence. A claim that comes again counts once."),
}


class Checked(NamedTuple):
    photo: Photo
    caption: str
    verdicts: list[Verdict]
    estimates: Mapping[str, float] = {}  # Only a reward with a fitted grade has those of `FACT_TERMS`.

    @property
    def doubted(self) -> list[Verdict]:
        labels = labels_of(self.verdicts)
        return [verdict for verdict, label in zip(self.verdicts, labels, strict=True) if label == "false"]

    @property
    def doubted_phrases(self) -> list[Span]:
        return [phrase for verdict in self.doubted for phrase in phrases_of(verdict)]


class Unchecked(NamedTuple):
    """A caption that says something, and that the verifier could not read or did not answer about."""

    where: str
    caption: str
    error: str

    @property
    def claims(self) -> int:
        """A sample that could not be read has no text, and is taken for one."""
        return count_claims(self.caption) or 1


def phrases_of(verdict: Verdict) -> tuple[Span, ...]:
    """Every run of words that are doubted at least half as much as the most doubted one, or else the whole claim."""
    if not verdict.doubts:
        return (verdict.phrase,)
    least = max(verdict.doubts) / 2
    words = zip(verdict.words, verdict.doubts, strict=True)
    phrases = []
    for is_doubted, run in groupby(words, lambda word: word[1] >= least):
        if is_doubted:
            spans = [span for span, _ in run]
            phrases.append((spans[0][0], spans[-1][1]))
    return tuple(phrases)


def check_claims(verifier: Scorer, photos: Sequence[Photo], captions: Sequence[str]) -> list[Checked | Unchecked]:
    """One for each pair."""

    def check(photos: list[Photo], captions: list[str]) -> list[Checked]:
        verdicts = as_verifier(verifier).verdicts(photos, captions)
        estimates = verifier.estimates(photos, captions).rows() if verifier.has_fitted_grade else [{}] * len(photos)
        return list(map(Checked, photos, captions, verdicts, estimates))

    pairs = list(zip(photos, captions, strict=True))
    verifier.announce(captions)
    chunks = batched(tqdm(pairs, "Checking claims", unit=" captions", delay=2), AT_ONCE)
    results = [result for chunk in chunks for result in each_pair(check, chunk)]
    return [
        Unchecked(photo.name, caption, result) if isinstance(result, str) else result
        for (photo, caption), result in zip(pairs, results, strict=True)
    ]


def require_countable(checked: Sequence[Checked], unchecked: Sequence[Unchecked], source: str) -> None:
    """Raise if the unchecked captions could overturn the count. A judge refuses the wildest ones first."""
    if not unchecked:
        return
    cause = f"{unchecked[0].where}: {unchecked[0].error}"
    if not checked:
        raise InputError(f"No caption of {source} could be checked. {cause} `check --no-claims` needs no photos.")
    false_claims = sum(shares(item.verdicts)[:, 1].sum() for item in checked)
    captions = len(checked) + len(unchecked)
    mean = false_claims / len(checked)
    least = false_claims / captions
    most = (false_claims + sum(item.claims for item in unchecked)) / captions
    if max(most - mean, mean - least) > max(_SLIGHT_SHARE * mean, _SLIGHT_COUNT):
        raise InputError(
            f"{len(unchecked):,} of the {captions:,} captions of {source} could not be checked, which is too many for "
            f"a count: a caption may make from {least:.2f} to {most:.2f} false claims. Mend or remove them; "
            f"`score` gives each row's error. The first is {cause}"
        )


def claim_counts(checked: Sequence[Checked]) -> dict[str, np.ndarray]:
    """For each of `TERMS` that is known, every caption's part and whole, as `Annotations.measure` gives them."""
    true_claims, false_claims = np.transpose([shares(item.verdicts).sum(0) for item in checked])
    parts: dict[str, Any] = {
        name: [item.estimates[name] for item in checked] for name in FACT_TERMS if name in checked[0].estimates
    }
    parts["true_claims"] = true_claims
    parts["false_claims"] = false_claims
    parts["doubted"] = [bool(item.doubted) for item in checked]
    return _of_one_each(parts) | broken_counts([item.caption for item in checked])


def broken_counts(captions: Sequence[str], reached_limit: ArrayLike = False) -> dict[str, np.ndarray]:
    """The same for the two figures that the text alone shows. `reached_limit` marks captions known to be cut."""
    looks_cut = [without_cut_ending(caption) != caption for caption in captions]
    loops = list(map(repeats_a_phrase, captions))
    return _of_one_each({"cut_off": np.logical_or(looks_cut, reached_limit), "loops": loops})


def _of_one_each(parts: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.column_stack([part, np.ones(len(part))]) for name, part in parts.items()}


def left_out(blank: int, unchecked: int) -> str:
    """For a sentence about the captions that are in no figure. It is empty if there are none."""
    kinds = {
        counted(blank, "blank or missing caption"): blank,
        f"{counted(unchecked, 'caption')} that could not be checked": unchecked,
    }
    return " and ".join(text for text, count in kinds.items() if count)


def recorded_errors(verifier: Scorer) -> dict[str, Any] | None:
    """How often the verifier erred on its test claims, if its provenance has figures that still hold."""
    provenance = verifier.config.provenance if isinstance(verifier, VQARReward) else {}
    if not provenance.get("claims") or "claim_recalibration" in provenance:  # That moves which claims are doubted.
        return None
    last_training = provenance["claims"][-1]
    test = last_training.get("test", {}).get("new", {})
    if not {"false_marked", "true_marked"} <= test.keys():
        return None
    return {
        "claims": test["claims"],
        "labellers": [labeller for labeller in ("model", "people") if last_training[labeller]],
        "false_missed": 1 - test["false_marked"]["value"],
        "true_doubted": test["true_marked"]["value"],
    }


def corrected_counts(
    checked: Sequence[Checked], labelled: Sequence[LabelledCaption]
) -> tuple[dict[str, Interval], int]:
    """True and false claims in a caption, given labels of a random part of them; and how many labels that is."""
    known = {}
    for caption in labelled:
        for claim, label, _ in caption.claims:
            known[Path(caption.photo.name).name, caption.caption, claim.start, claim.end] = label

    photos = [item.photo.name for item in checked]
    labels = []  # for each caption, its claims' labels, with None for a claim that has none
    for item in checked:
        file_name = Path(item.photo.name).name
        claims = [verdict.claim for verdict in item.verdicts]
        labels.append([known.get((file_name, item.caption, claim.start, claim.end)) for claim in claims])
    used = sum(label is not None for caption_labels in labels for label in caption_labels)
    count = len({photo for photo, caption_labels in zip(photos, labels, strict=True) if any(caption_labels)})
    if count < MIN_PHOTOS:
        raise InputError(
            f"The labels match claims about {count} of these photos, and a correction needs {MIN_PHOTOS}. "
            "Label more of the claims that `check` writes to claims.jsonl, and leave their spans as they are."
        )
    if used < len(known):
        logger.warning(
            "%d of the %d labels are of no claim of these captions, and are left out.", len(known) - used, len(known)
        )

    predicted = [shares(item.verdicts) for item in checked]
    figures = {}
    for column, kind in enumerate(("true", "false")):
        predictions = [caption_shares[:, column] for caption_shares in predicted]
        targets = []
        for caption_labels in labels:
            targets.append(np.array([np.nan if label is None else label == kind for label in caption_labels], float))
        figures[f"{kind}_claims"] = corrected_count(predictions, targets, photos)
    return figures, used
