"""What only some scorers can do. A caller asks with `isinstance`. `VQARReward` has and documents them all."""

from typing import Protocol, TypedDict, runtime_checkable

import numpy as np

from vqar_reward.data.images import ImageLike
from vqar_reward.errors import InputError
from vqar_reward.scorers.claim_verifier import ClaimScore
from vqar_reward.scorers.scorer import Captions, Images, Scorer


class WordSupport(TypedDict):
    word: str
    support: float
    supported: bool


class Explanation(TypedDict):
    score: float
    uncertainty: float
    faithfulness: float
    well_formedness: float
    claims: list[ClaimScore]
    words: list[WordSupport]


@runtime_checkable
class Explainer(Protocol):
    def explain(self, image: ImageLike, caption: str) -> Explanation: ...


@runtime_checkable
class Tagger(Protocol):
    def tag(self, images: Images, *, progress: bool = False) -> list[list[str]]: ...
    def nouns(self) -> list[str]: ...


@runtime_checkable
class Ensemble(Protocol):
    def ensemble_logits(
        self, images: Images, captions: Captions, *, progress: bool = False, masked_labels: float = 0.0
    ) -> np.ndarray: ...


@runtime_checkable
class KnowsItsTrainingCaptions(Protocol):
    def caption_places(self, captions: Captions) -> np.ndarray: ...


def as_tagger(scorer: Scorer) -> Tagger:
    if not isinstance(scorer, Tagger):
        raise InputError(f"This needs a reward that tags photos, and {scorer.name} does not. Use fast or strict.")
    return scorer


def as_ensemble(scorer: Scorer) -> Ensemble:
    if not isinstance(scorer, Ensemble):
        raise InputError(f"This needs a reward with several heads, and {scorer.name} has not. Use fast or strict.")
    return scorer
