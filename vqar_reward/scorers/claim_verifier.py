"""The interface of whatever checks claims against a photo, and all that follows from its verdicts."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypedDict

import numpy as np

from vqar_reward.claims.pruning import keep_claims
from vqar_reward.claims.splitting import Claim, split_claims
from vqar_reward.claims.tally import Prices, tally
from vqar_reward.claims.verdicts import SUPPORTED, Verdict
from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import as_pairs
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.errors import InputError
from vqar_reward.scorers.estimates import BEST_GRADE, WORST_GRADE, Estimates
from vqar_reward.scorers.scorer import Calibration, Captions, Images, Scorer


class ClaimScore(TypedDict):
    text: str
    start: int
    end: int
    score: float  # the probability that it is true
    vague: float  # the probability that it says nothing checkable
    phrase: list[int]  # the start and the end, in the caption, of its most doubted words


class ClaimVerifier(Scorer):
    """A scorer that judges each claim. A subclass also supplies `verify`, and inherits the rest."""

    @abstractmethod
    def verify(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False
    ) -> list[list[Verdict]]:
        """A verdict on every claim of each photo's caption. A photo may come several times."""

    @property
    def checks_truth(self) -> bool:
        return True

    @property
    def prices(self) -> Prices:
        return Prices()

    def resumable(self, folder: Path) -> AbstractContextManager:
        """Around a job with no journal. One whose verdicts are paid for keeps them in `folder` until the job ends."""
        return nullcontext()

    def beyond_claims(
        self, photos: Sequence[Photo], captions: Sequence[str], verdicts: Sequence[Sequence[Verdict]]
    ) -> np.ndarray:
        """What each caption adds to its tally besides the truth of its claims."""
        return np.zeros(len(captions))

    def raw_estimates(
        self, photos: list[Photo], captions: list[str], progress: bool, false_claim_cost: float | None = None
    ) -> Estimates:
        """Without a fitted grade, it grades by the tally of its verdicts."""
        if not self.checks_truth:
            return super().raw_estimates(photos, captions, progress)
        prices = self.prices if false_claim_cost is None else self.prices._replace(false_claim=false_claim_cost)
        verdicts = self.verdicts(photos, captions, progress=progress)
        tallies = [tally(caption_verdicts, prices) for caption_verdicts in verdicts]
        return Estimates.of_grades((tallies + self.beyond_claims(photos, captions, verdicts)).astype(np.float32))

    def verdicts(self, images: Images, captions: Captions, *, progress: bool = False) -> list[list[Verdict]]:
        photos, texts = as_pairs(images, captions)
        return self.verify(photos, list(map(split_claims, texts)), progress)

    def claims(self, images: Images, captions: Captions, *, progress: bool = False) -> list[list[ClaimScore]]:
        """Each caption's sentences and clauses in reading order. The fast reward scores only their topic."""
        verdicts = self.verdicts(images, captions, progress=progress)
        return [list(map(as_score, caption_verdicts)) for caption_verdicts in verdicts]

    def prune(
        self, images: Images, captions: Captions, *, threshold: float = SUPPORTED, progress: bool = False
    ) -> list[str]:
        """Each caption without the claims that score under `threshold`, and otherwise word for word."""
        photos, texts = as_pairs(images, captions)
        pruned = []
        for text, verdicts in zip(texts, self.verdicts(photos, texts, progress=progress), strict=True):
            claims = [verdict.claim for verdict in verdicts]
            is_kept = [verdict.score >= threshold for verdict in verdicts]
            pruned.append(keep_claims(text, claims, is_kept))
        return pruned

    def by_claims(self, false_claim_cost: float | None = None) -> "ByClaims":
        """The grade as a scorer. With a `false_claim_cost` of 2, an error costs twice what it usually does."""
        if not self.checks_truth:
            raise InputError(f"This needs a reward that checks claims, and {self.name} does not. Use strict.")
        if false_claim_cost is not None and not false_claim_cost >= 0:
            raise InputError(f"The cost of a false claim must be 0 or more, got {false_claim_cost}.")
        return ByClaims(self, false_claim_cost)


class ByClaims(ClaimVerifier):
    """Its logit is a verifier's grade. Its score orders captions in the same way, and is no probability."""

    def __init__(self, verifier: ClaimVerifier, false_claim_cost: float | None) -> None:
        self._verifier = verifier
        self._false_claim_cost = false_claim_cost
        self.kind = "grade" if verifier.has_fitted_grade else "tally"
        self.midpoint = (WORST_GRADE + BEST_GRADE) / 2 if verifier.has_fitted_grade else 0.0

    def raw_estimates(
        self, photos: list[Photo], captions: list[str], progress: bool, false_claim_cost: float | None = None
    ) -> Estimates:
        cost = self._false_claim_cost if false_claim_cost is None else false_claim_cost
        return self._verifier.raw_estimates(photos, captions, progress, cost)

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return self.raw_estimates(photos, captions, progress).grade

    def verify(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False
    ) -> list[list[Verdict]]:
        return self._verifier.verify(photos, claims, progress)

    def baseline(self) -> Scorer | None:
        return self._verifier.baseline()

    def uncertainty(self, images: Images, captions: Captions, *, progress: bool = False) -> np.ndarray:
        return self._verifier.uncertainty(images, captions, progress=progress)

    def announce(self, captions: Iterable[str]) -> None:
        self._verifier.announce(captions)

    def by_claims(self, false_claim_cost: float | None = None) -> "ByClaims":
        return self if false_claim_cost is None else self._verifier.by_claims(false_claim_cost)

    def without_form(self) -> Scorer:
        return as_verifier(self._verifier.without_form()).by_claims(self._false_claim_cost)

    def for_training(self, style: str) -> "ByClaims":
        return ByClaims(self._verifier.for_training(style), self._false_claim_cost)

    def resumable(self, folder: Path) -> AbstractContextManager:
        return self._verifier.resumable(folder)

    @property
    def prices(self) -> Prices:
        return self._verifier.prices

    @property
    def photo_needs(self) -> PhotoNeeds:
        return self._verifier.photo_needs

    @property
    def has_fitted_grade(self) -> bool:
        return self._verifier.has_fitted_grade

    @property
    def calibration(self) -> Calibration:
        return Calibration(trained_photos=self._verifier.calibration.trained_photos)

    @property
    def fingerprint(self) -> str:
        return f"{self.kind} {self._false_claim_cost} {self.prices} {self._verifier.fingerprint}"

    @property
    def name(self) -> str:
        return f"the {self.kind} of {self._verifier.name}"

    @property
    def description(self) -> str:
        return f"the {self.kind} of {self._verifier.description}"


def as_verifier(scorer: Scorer) -> ClaimVerifier:
    if not isinstance(scorer, ClaimVerifier):
        raise InputError(f"This needs a reward that checks claims, and {scorer.name} does not. Use strict.")
    return scorer


def as_score(verdict: Verdict) -> ClaimScore:
    claim = verdict.claim
    return ClaimScore(
        text=claim.text,
        start=claim.start,
        end=claim.end,
        score=verdict.score,
        vague=verdict.vague,
        phrase=list(verdict.phrase),
    )
