"""A judge behind an OpenAI-compatible endpoint such as vLLM's."""

import copy
import hashlib
import json
import logging
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import cached_assets_path
from tqdm.auto import tqdm

from vqar_reward.cache import FeatureCache
from vqar_reward.claims.splitting import count_claims
from vqar_reward.data.images import Photo
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.errors import InputError
from vqar_reward.scorers import questions
from vqar_reward.scorers.chat_client import LONGEST_SIDE, OPTIONS, ChatClient, Refusal
from vqar_reward.scorers.chat_judge import ChatJudge, Request
from vqar_reward.scorers.questions import Question, Unanswered

logger = logging.getLogger(__name__)

LARGE_JOB = 100  # From this many requests, the user is told, since each may be paid for.
_CACHE_BYTES = 4 << 20  # a million answers
_TURN_REASONING_OFF = (
    f"If the model reasons first, turn that off: set {OPTIONS} to "
    """'{"reasoning_effort": "none"}' for Ollama and OpenAI, or to """
    """'{"chat_template_kwargs": {"enable_thinking": false}}' for vLLM."""
)


class Endpoint(ChatJudge):
    """One request for each claim, after a probe of the judge. The URL may end in `?model=NAME&workers=16`."""

    kind = "endpoint"

    def __init__(
        self, url: str, feature_cache: str | Path | None = None, request_options: Mapping[str, Any] | None = None
    ) -> None:
        self._client = ChatClient(url, request_options)
        probed = self._probe()
        # A name or a folder can be given to new weights, but those would not give the probe the very same odds.
        knows_weights = self._client.weights and all(map(math.isfinite, probed))
        folder = (feature_cache or cached_assets_path("vqar_reward")) if knows_weights else None
        self._caches = [FeatureCache(f"{self.fingerprint} {probed}", folder, _CACHE_BYTES)]
        self._failures: dict[str, InputError] = {}  # A job asks again to find the row at fault, and must not pay again.
        self._charges_unanswered = False
        self._has_announced = False

    def answer(self, requests: Mapping[str, Request], progress: bool) -> dict[str, float]:
        logits = {key: logit for key in requests if (logit := self._recall(key)) is not None}
        new = [request for key, request in requests.items() if key not in logits and key not in self._failures]
        self._say_requests(len(new))
        if new:
            # Unlike an executor's threads, these are never waited for, so Ctrl-C stops a job whose server hangs.
            with ThreadPool(min(self._client.workers, len(new))) as pool:
                outcomes = pool.imap_unordered(self._outcome, new)
                for key, outcome in tqdm(outcomes, "Asking", len(new), unit=" claims", disable=not progress, delay=2):
                    if isinstance(outcome, InputError):
                        self._failures[key] = outcome
                        if self._charges_unanswered and isinstance(outcome, Unanswered):
                            logger.warning("Warning: a claim counts as false, since it got no answer. %s", outcome)
                    else:
                        logits[key] = outcome
                        self._keep(key, outcome)
        return {key: logits[key] if key in logits else self._in_place_of(self._failures[key]) for key in requests}

    def for_training(self, style: str) -> "Endpoint":
        """To it, a claim that gets no answer is false. So one refusal ends no run, and a policy hides nothing by it."""
        view = copy.copy(self)
        view._charges_unanswered = True
        return view

    @contextmanager
    def resumable(self, folder: Path) -> Iterator[None]:
        """For a job with no journal. Its answers are in `folder` until the block ends well."""
        self._caches.append(FeatureCache(self.fingerprint, folder, _CACHE_BYTES))
        try:
            yield
        finally:
            self._caches.pop()
        shutil.rmtree(folder, ignore_errors=True)

    def announce(self, captions: Iterable[str]) -> None:
        self._say_requests(sum(map(count_claims, captions)))

    @property
    def photo_needs(self) -> PhotoNeeds:
        return PhotoNeeds(LONGEST_SIDE)

    @property
    def fingerprint(self) -> str:
        client = self._client
        parts = client.url, client.model, client.weights, client.options, questions.VERSION, LONGEST_SIDE
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]

    @property
    def name(self) -> str:
        return self._client.model

    @property
    def description(self) -> str:
        return f"{self.name}, asked about each claim on a server"

    def _probe(self) -> list[float]:
        photo, question = questions.plain_picture("red")
        try:
            self._client.settle_options(photo, question.text)
        except Refusal as error:
            raise InputError(f"{error} The model must take images, and {OPTIONS} changes the request.") from None
        try:
            return questions.probe(self._ask)
        except Unanswered as error:
            raise InputError(f"{error} {_TURN_REASONING_OFF}") from None

    def _in_place_of(self, failure: InputError) -> float:
        if not isinstance(failure, Unanswered):
            raise InputError(str(failure))
        if not self._charges_unanswered:
            raise Unanswered(f"{failure} Leave the caption out, or use another judge.")
        return -math.inf

    def _outcome(self, request: Request) -> tuple[str, float | InputError]:
        try:
            logit = self._ask(request.photo, request.question)
            return request.key, float(np.float32(logit))  # as a cache gives it
        except InputError as error:
            return request.key, type(error)(str(error))  # Its traceback would keep the photo in memory.

    def _ask(self, photo: Photo, question: Question) -> float:
        try:
            return questions.read_answer(question, *self._client.reply(photo, question.text))
        except Refusal as refusal:
            # If a harmless request is refused too, as when credit runs out, the job stops and blames no caption.
            picture, harmless = questions.plain_picture("red")
            self._client.reply(picture, harmless.text)
            raise Unanswered(f"{refusal} It asked about {question.statement[:60]!r}.") from None

    def _recall(self, key: str) -> float | None:
        for cache in self._caches:
            if key in cache:
                (logit,) = cache.get([key], str, lambda _: [], 1)  # It is there, so nothing is computed.
                return logit.item()
        return None

    def _keep(self, key: str, logit: float) -> None:
        for cache in self._caches:  # A cache stores what it is made to compute.
            cache.get([key], str, lambda _: torch.tensor([[logit]]), 1)

    def _say_requests(self, claims: int) -> None:
        if claims >= LARGE_JOB and not self._has_announced:
            self._has_announced = True
            logger.warning(
                "This will make up to %s requests to %s, one for each claim.", f"{claims:,}", self._client.url
            )
