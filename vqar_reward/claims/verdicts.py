"""What a verifier found of each claim, and the counts that follow from that. All of it is plain arithmetic."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from vqar_reward.claims.splitting import Claim
from vqar_reward.text.sentences import Span
from vqar_reward.text.words import FUNCTION_WORDS, normalise, stem, word_spans

SUPPORTED = 0.5  # A claim that scores less is marked, and pruned.
_NO_CLAIM = -1000.0  # in effect false, and finite so that gradients stay so


class Verdict(NamedTuple):
    """A verifier fills in what it can tell. Without `doubts`, all of a claim's words are doubted alike."""

    claim: Claim
    logit: float  # that the claim is true
    vague: float = 0.0  # the probability that it says nothing checkable
    repeats: float = 0.0  # the probability that it only says again what its caption has said
    doubts: tuple[float, ...] = ()  # for each of its `words`, the probability that it lies in a false phrase

    @property
    def score(self) -> float:
        return float(expit(self.logit))

    @property
    def words(self) -> list[Span]:
        """Their places in the caption."""
        return [(self.claim.start + start, self.claim.start + end) for start, end in word_spans(self.claim.text)]

    @property
    def phrase(self) -> Span:
        """The most doubted word, with those of its neighbours that are doubted half as much or more."""
        if not self.doubts:
            return self.claim.start, self.claim.end
        most = max(self.doubts)
        first = last = self.doubts.index(most)
        while first > 0 and self.doubts[first - 1] >= most / 2:
            first -= 1
        while last + 1 < len(self.doubts) and self.doubts[last + 1] >= most / 2:
            last += 1
        return self.words[first][0], self.words[last][1]


def weakest(verdicts: Sequence[Verdict], sharpness: float) -> float:
    """A soft minimum of the distinct claims' logits. One more claim can only lower it, so padding hides nothing.

    A product of probabilities would let the small doubts about many true claims add up to a false one.
    """
    logits = {normalise(verdict.claim.text): verdict.logit for verdict in verdicts}.values()
    if not logits:
        return _NO_CLAIM
    return -float(logsumexp([-sharpness * logit for logit in logits])) / sharpness


def shares(verdicts: Sequence[Verdict]) -> np.ndarray:
    """How much each of a caption's claims counts as a true one and as a false one, (claims, 2).

    A vague claim is neither. A true one counts if it adds something, and a false one unless it is a copy.
    """
    texts = [normalise(verdict.claim.text) for verdict in verdicts]
    rows = []
    for index, (verdict, new) in enumerate(zip(verdicts, new_words(verdicts), strict=True)):
        counts_as_true = adds_something(verdict, new)
        counts_as_false = verdict.vague < 0.5 and texts[index] not in texts[:index]
        # These are products, so that a score of NaN is never hidden by a zero.
        rows.append((verdict.score * counts_as_true, (1 - verdict.score) * counts_as_false))
    return np.array(rows, dtype=float).reshape(-1, 2)


def labels_of(verdicts: Sequence[Verdict]) -> list[str]:
    """The likeliest label of each of a caption's claims."""

    def label(verdict: Verdict, new: list[bool]) -> str:
        if verdict.vague >= 0.5:
            return "vague"
        if verdict.score < SUPPORTED:
            return "false"
        return "true" if adds_something(verdict, new) else "repeat"

    return list(map(label, verdicts, new_words(verdicts)))


def counted(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Those of a caption's claims that are neither vague nor said before."""
    return [verdict for verdict, new in zip(verdicts, new_words(verdicts), strict=True) if adds_something(verdict, new)]


def adds_something(verdict: Verdict, new: Sequence[bool]) -> bool:
    return any(new) and verdict.vague < 0.5 and verdict.repeats < 0.5


def new_words(verdicts: Sequence[Verdict]) -> Iterator[list[bool]]:
    return first_uses([verdict.claim.text for verdict in verdicts])


def first_uses(claims: Sequence[str]) -> Iterator[list[bool]]:
    """For each word of each claim: whether it says something, and its caption has not yet used it in any form."""
    used_stems: set[str] = set()
    for claim in claims:
        flags = []
        for start, end in word_spans(claim):
            word = claim[start:end].lower()
            flags.append(word not in FUNCTION_WORDS and stem(word) not in used_stems)
            used_stems.add(stem(word))
        yield flags
