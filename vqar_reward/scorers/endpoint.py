"""Any chat model as the verifier, behind an OpenAI-compatible endpoint such as vLLM's."""

import base64
import io
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import numpy as np
import torch
from huggingface_hub import cached_assets_path
from tqdm.auto import tqdm

from vqar_reward import web
from vqar_reward.cache import FeatureCache
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, RewardError, import_extra
from vqar_reward.runtime import ahead
from vqar_reward.scorers.claims import ClaimVerifier
from vqar_reward.text.chat import answer
from vqar_reward.text.claims import Claim, split_claims
from vqar_reward.text.pruning import refers_back
from vqar_reward.text.sentences import is_heading
from vqar_reward.text.verdicts import Verdict, weakest
from vqar_reward.text.words import MAX_CHARACTERS

logger = logging.getLogger(__name__)

QUESTION = 'Is everything in this statement true of the image? "{}" Answer yes or no.'
KEY = "OPENAI_API_KEY"
RETRIES = 12  # The client's pauses double up to 8 seconds, so these span more than a minute.
LARGE_JOB = 100  # requests
_CERTAIN = 7.0  # the logit of a plain yes, and the most that log-probabilities may give
_LONGEST_SIDE, _ANSWER_TOKENS, _TIMEOUT = 1024, 16, 300
_YES_OR_NO = re.compile(
    r"\W*(?:answer:\W*)?(yes|no)(?:\s*$|\s*[^\w\s/]|\s+(?:it|this|the|there|everything)\b|\s*\n)", re.I
)

Ask = tuple[Photo, str]  # a photo and the question about it


def is_endpoint(url: str) -> bool:
    return bool(re.search(r"/v\d\w*(/openai)?/?$", urlsplit(url).path))


class Endpoint(ClaimVerifier):
    """One request for each claim. The URL may end in `?model=NAME&workers=16`, and answers are kept on disk."""

    kind = "endpoint"

    def __init__(self, url: str, feature_cache: str | Path | None = None) -> None:
        self._openai = import_extra("openai", "endpoint", "A chat model as the verifier")
        parts = urlsplit(url)
        options = {name: values[-1] for name, values in parse_qs(parts.query).items()}
        if parts.username or options.keys() - {"model", "workers"} or not options.get("workers", "1").isdecimal():
            raise InputError(f"An endpoint's URL takes only ?model=NAME and &workers=NUMBER. Put its key in {KEY}.")
        self._url, self._workers = (
            parts._replace(query="").geturl().rstrip("/"),
            max(1, int(options.get("workers", 16))),
        )
        self._key, self._gives_logprobs = web.secret(KEY), True
        self._client = self._openai.OpenAI(
            base_url=self._url,
            api_key=self._key or "none",
            max_retries=RETRIES,
            timeout=_TIMEOUT,
            http_client=self._openai.DefaultHttpxClient(trust_env=not web.is_loopback(parts.hostname or "")),
        )
        self._model = options.get("model") or self._only_model()
        self._answers = FeatureCache(self.fingerprint, feature_cache or cached_assets_path("vqar_reward"), 1 << 20)
        self._has_announced = False

    def verify(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False
    ) -> list[list[Verdict]]:
        questions = list(map(_questions, claims))
        asks = {
            _name((photo, text)): (photo, text)
            for photo, own in zip(photos, questions, strict=True)
            for text in own
            if text
        }
        self._say_requests(sum(name not in self._answers for name in asks))
        answers = ahead(self._logit, asks.values(), 4 * self._workers, self._workers)
        shown = tqdm(answers, "Asking", len(asks), unit=" claims", disable=not progress, delay=2)
        logits = dict(zip(asks, shown, strict=True))
        return [
            [
                Verdict(claim, logits[_name((photo, text))]) if text else Verdict(claim, _CERTAIN, vague=1.0)
                for claim, text in zip(own, texts, strict=True)
            ]
            for photo, own, texts in zip(photos, claims, questions, strict=True)
        ]

    def announce(self, captions: Iterable[str]) -> None:
        self._say_requests(sum(len(split_claims(caption[:MAX_CHARACTERS])) for caption in captions))

    def _say_requests(self, claims: int) -> None:
        if claims >= LARGE_JOB and not self._has_announced:
            self._has_announced = True
            logger.warning("This will make up to %s requests to %s, one for each claim.", f"{claims:,}", self._url)

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        """That of the weakest claim. It is not calibrated on people's ratings."""
        found = [weakest(own, sharpness=2.0) for own in self.verdicts(photos, captions, progress=progress)]
        return np.array(found, np.float32).clip(min=-2 * _CERTAIN)

    @property
    def fingerprint(self) -> str:
        return f"{self._url} {self._model} {QUESTION} {_LONGEST_SIDE} {_CERTAIN}"

    @property
    def name(self) -> str:
        return self._model

    @property
    def description(self) -> str:
        return f"{self._model}, asked about each claim on a server"

    def _only_model(self) -> str:
        with self._naming_errors():
            names = [model.id for model in self._client.with_options(max_retries=2).models.list()]
        if len(names) != 1:
            raise InputError(
                f"{self._url} serves {len(names)} models: {', '.join(names[:8])}. End its URL in ?model=NAME."
            )
        return names[0]

    def _logit(self, ask: Ask) -> float:
        (logit,) = self._answers.get([ask], _name, lambda _: torch.tensor([[self._ask(*ask)]]), 1)
        return logit.item()

    def _ask(self, photo: Photo, question: str) -> float:
        content = [{"type": "image_url", "image_url": {"url": _data_url(photo)}}, {"type": "text", "text": question}]
        request = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": _ANSWER_TOKENS}
        with self._naming_errors():
            choices = self._complete(request).choices
        said = (choices[0].message.content or "") if choices else ""
        if not (word := _YES_OR_NO.match(answer(said))):
            raise InputError(
                f"{self._model} answered {self._without_key(said)[:80]!r}, which is neither yes nor no. "
                "Serve a model that answers at once, with any reasoning turned off."
            )
        odds = _log_odds(choices[0].logprobs)
        return (_CERTAIN if word[1].lower() == "yes" else -_CERTAIN) if odds is None else odds

    def _complete(self, request: dict[str, Any]) -> Any:
        create = self._client.chat.completions.create
        if self._gives_logprobs:
            try:
                return create(model=self._model, **request, logprobs=True, top_logprobs=5)
            except self._openai.APIStatusError as error:
                if "logprobs" not in str(error).lower():
                    raise
                self._gives_logprobs = False
        return create(model=self._model, **request)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except self._openai.OpenAIError as error:
            cause = self._without_key(str(error))[:300]
            raise RewardError(f"The endpoint at {self._url} failed: {cause} Check the server, and {KEY}.") from None

    def _without_key(self, text: str) -> str:
        """Some servers repeat a key that they refuse."""
        return text.replace(self._key, "[key]") if self._key else text


def _questions(claims: Sequence[Claim]) -> list[str]:
    """Empty for a heading. A claim that starts with a pronoun comes with the sentence that it refers to."""
    questions, subject = [], ""
    for claim in claims:
        text = " ".join(claim.text.split()).replace('"', "'")
        context = f'After "{subject}" comes a further statement. ' if subject and refers_back(text) else ""
        subject = subject if context else text
        questions.append("" if is_heading(text) else context + QUESTION.format(text))
    return questions


def _name(ask: Ask) -> str:
    return f"{ask[0].key} {ask[1]}"


def _log_odds(logprobs: Any) -> float | None:
    """Of yes against no, at the first token that is either. One that is not listed is as likely as the last that is."""
    for token in getattr(logprobs, "content", None) or ():
        listed = {top.token: top.logprob for top in token.top_logprobs or ()}
        if _bare(token.token) in ("yes", "no") and len(listed) > 1:
            yes, no = (
                np.logaddexp.reduce(
                    [value for text, value in listed.items() if _bare(text) == word] or [min(listed.values())]
                )
                for word in ("yes", "no")
            )
            return None if math.isnan(yes - no) else float(np.clip(yes - no, -_CERTAIN, _CERTAIN))
    return None


def _bare(token: str) -> str:
    return re.sub(r"[^A-Za-z]", "", token).lower()


@lru_cache(64)  # A photo's claims are asked about one after another.
def _data_url(photo: Photo) -> str:
    picture, buffer = photo.open(), io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(buffer, "JPEG", quality=92)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
