"""The interface of whatever checks claims against a photo, and all that follows from its verdicts."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import as_pairs
from vqar_reward.errors import InputError
from vqar_reward.scorers.base import Ability, Calibration, Captions, Images, Scorer
from vqar_reward.scorers.trl_reward import TRLReward
from vqar_reward.text.claims import Claim, split_claims
from vqar_reward.text.pruning import keep_claims
from vqar_reward.text.verdicts import SUPPORTED, Account, Prices, Verdict, credits

_PASSED_ON: tuple[Ability, ...] = "baseline", "verify"  # from a verifier to its tally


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

    def beyond_claims(
        self, photos: Sequence[Photo], captions: Sequence[str], verdicts: Sequence[Sequence[Verdict]]
    ) -> list[Account]:
        """What each caption adds to its tally besides the truth of its claims."""
        return [Account()] * len(captions)

    def verdicts(self, images: Images, captions: Captions, *, progress: bool = False) -> list[list[Verdict]]:
        photos, texts = as_pairs(images, captions)
        return self.verify(photos, list(map(split_claims, texts)), progress)

    def claims(self, images: Images, captions: Captions, *, progress: bool = False) -> list[list[ClaimScore]]:
        """Each caption's sentences and clauses in reading order. The fast reward scores only their topic."""
        return [list(map(as_score, own)) for own in self.verdicts(images, captions, progress=progress)]

    def prune(
        self, images: Images, captions: Captions, *, threshold: float = SUPPORTED, progress: bool = False
    ) -> list[str]:
        """Each caption without the claims that score under `threshold`, and otherwise word for word."""
        photos, texts = as_pairs(images, captions)
        return [
            keep_claims(text, [verdict.claim for verdict in own], [verdict.score >= threshold for verdict in own])
            for text, own in zip(texts, self.verdicts(photos, texts, progress=progress), strict=True)
        ]

    def by_claims(self, false_claim_cost: float | None = None) -> "Tally":
        """A scorer whose logit pays for each true claim and charges for each false one.

        A higher `false_claim_cost` than the reward's own, in true claims, favours captions that say less and err less.
        """
        if not self.checks_truth:
            raise InputError(f"A tally needs a reward that checks claims, and {self.name} does not. Use strict.")
        if false_claim_cost is None:
            return Tally(self, self.prices)
        if not false_claim_cost >= 0:
            raise InputError(f"The cost of a false claim must be 0 or more, got {false_claim_cost}.")
        return Tally(self, self.prices._replace(false_claim=false_claim_cost))


class Tally(Scorer):
    """Its logit is about the true claims minus the false ones. It orders captions, and its score is no probability."""

    kind = "tally"

    def __init__(self, verifier: ClaimVerifier, prices: Prices) -> None:
        self.verifier, self.prices = verifier, prices
        self.claims, self.prune, self.verdicts = verifier.claims, verifier.prune, verifier.verdicts
        for ability in filter(verifier.can, _PASSED_ON):
            setattr(self, ability, verifier.ability(ability))

    def accounts(self, images: Images, captions: Captions, *, progress: bool = False) -> list[Account]:
        photos, texts = as_pairs(images, captions)
        verdicts = self.verifier.verdicts(photos, texts, progress=progress)
        besides = self.verifier.beyond_claims(photos, texts, verdicts) if texts else []
        return [
            Account([*credits(own, self.prices), *rest.credits], rest.whole)
            for own, rest in zip(verdicts, besides, strict=True)
        ]

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return np.array([account.total for account in self.accounts(photos, captions, progress=progress)], np.float32)

    def announce(self, captions: Iterable[str]) -> None:
        self.verifier.announce(captions)

    def by_claims(self, false_claim_cost: float | None = None) -> "Tally":
        return self if false_claim_cost is None else self.verifier.by_claims(false_claim_cost)

    def without_form(self) -> Scorer:
        return self.verifier.without_form().ability("by_claims")(self.prices.false_claim)

    def as_trl_reward(self, pessimism: float = 0.0, token_limit: int | None = None) -> TRLReward:
        """TRL gets one number for a caption, and `PPOTrainer` also reads which words earned it.

        Given the trainer's `max_completion_length` as `token_limit`, a sentence that it cut earns nothing.
        """
        if pessimism:
            raise InputError("A tally has no ensemble to be pessimistic about. Leave out pessimism.")
        return TRLReward(self.kind, self.logits, self.accounts, token_limit)

    @property
    def checks_truth(self) -> bool:
        return True

    @property
    def calibration(self) -> Calibration:
        return Calibration(trained_photos=self.verifier.calibration.trained_photos)

    @property
    def fingerprint(self) -> str:
        return f"{self.kind} {self.prices} {self.verifier.fingerprint}"

    @property
    def name(self) -> str:
        return f"the tally of {self.verifier.name}"

    @property
    def description(self) -> str:
        return f"the tally of {self.verifier.description}"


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
