"""A judge: any chat model that sees photos, asked yes or no about each claim, with nothing fitted."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vqar_reward.claims.splitting import Claim
from vqar_reward.claims.verdicts import Verdict, weakest
from vqar_reward.data.images import Photo
from vqar_reward.scorers import questions
from vqar_reward.scorers.claim_verifier import ClaimVerifier
from vqar_reward.scorers.questions import CERTAIN, Question


class Request(NamedTuple):
    photo: Photo
    question: Question

    @property
    def key(self) -> str:
        return f"{self.photo.key} {self.question.text}"


class ChatJudge(ClaimVerifier):
    """`Endpoint` asks a server, and `LocalJudge` a model in this process. `JudgedReward` gives either a grade."""

    revision: str | None = None  # of a model from the Hub

    @abstractmethod
    def answer(self, requests: Mapping[str, Request], progress: bool) -> dict[str, float]:
        """The log-odds of yes against no, under each request's key."""

    def verify(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False
    ) -> list[list[Verdict]]:
        requests = []  # for each claim of each caption
        for photo, caption_claims in zip(photos, claims, strict=True):
            requests.append([Request(photo, question) for question in questions.questions_about(caption_claims)])
        distinct = {request.key: request for caption_requests in requests for request in caption_requests}
        logits = self.answer(distinct, progress)
        return [
            questions.verdicts_from(caption_claims, [logits[request.key] for request in caption_requests])
            for caption_claims, caption_requests in zip(claims, requests, strict=True)
        ]

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        """That of the weakest claim."""
        verdicts = self.verdicts(photos, captions, progress=progress)
        logits = [weakest(caption_verdicts, sharpness=2.0) for caption_verdicts in verdicts]
        return np.array(logits, np.float32).clip(min=-2 * CERTAIN)
