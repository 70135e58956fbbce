"""A reward that `vqar-reward serve` holds, perhaps on another machine."""

import base64
import copy
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import requests
from urllib3 import Retry

from vqar_reward import web
from vqar_reward.claims.splitting import Claim
from vqar_reward.claims.verdicts import Verdict
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, RewardError
from vqar_reward.scorers.claim_verifier import ClaimVerifier
from vqar_reward.scorers.estimates import Estimates
from vqar_reward.scorers.gate import Gate
from vqar_reward.scorers.scorer import Calibration, Scorer

# Pauses double from a second to 15, and add up to two minutes. That outlasts a server's restart.
RETRY = Retry(12, allowed_methods=None, status_forcelist=(429, 500, 502, 503, 504), backoff_factor=0.5, backoff_max=15)
_FIRST_TRIES = 3  # A wrong address should not take that long to show.
_TIMEOUT = 10, 600  # seconds to connect, and to answer
# A request is closed at so many pairs or bytes, which keeps it inside the server's limits.
_PAIRS = 256
_BYTES = 16 << 20
_PHOTO_BYTES = 32 << 20  # A larger photo is refused here, by its name, before it is sent.


class Remote(ClaimVerifier):
    """A call that fails raises, and never becomes a score. The token is read from VQAR_REWARD_TOKEN."""

    kind = "vqar"

    def __init__(self, url: str, baseline: Callable[[], Scorer]) -> None:
        self._url = url.rstrip("/")
        self._form = True
        self._run_style: str | None = None
        self._load_baseline = baseline
        self._about = self._call("reward", None, RETRY.new(total=_FIRST_TRIES))
        self.midpoint = self._about.get("midpoint", 0.0)

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return np.array(self._ask("score", "logits", photos, {"captions": captions}), np.float32)

    def verify(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False
    ) -> list[list[Verdict]]:
        if "prices" not in self._about:
            raise InputError(f"The server at {self._url} gives no claims. Serve a VQAR reward, with this release.")
        columns = {
            "captions": list(map(_spread_out, claims)),
            "spans": [[(claim.start, claim.end) for claim in caption_claims] for caption_claims in claims],
        }
        answers = self._ask("claims", "claims", photos, columns)
        verdicts = []
        for caption_claims, caption_answers in zip(claims, answers, strict=True):
            answered = zip(caption_claims, caption_answers, strict=True)
            verdicts.append([_verdict(claim, answer) for claim, answer in answered])
        return verdicts

    def raw_estimates(
        self, photos: list[Photo], captions: list[str], progress: bool, false_claim_cost: float | None = None
    ) -> Estimates:
        if "has_fitted_grade" not in self._about:
            raise InputError(f"The server at {self._url} gives no grades. Upgrade vqar-reward there.")
        rows = self._ask("grade", "estimates", photos, {"captions": captions}, false_claim_cost=false_claim_cost)
        columns = [np.array([row.get(name, np.nan) for row in rows], np.float32) for name in Estimates._fields]
        return Estimates(*columns)

    def baseline(self) -> Scorer:
        return self._load_baseline()

    def without_form(self) -> "Remote":
        view = copy.copy(self)
        view._form = False
        return view

    def for_training(self, style: str) -> "Remote":
        view = copy.copy(self)
        view._run_style = style
        return view

    @property
    def checks_truth(self) -> bool:
        return self._about.get("checks_truth", False)

    @property
    def has_fitted_grade(self) -> bool:
        return self._about.get("has_fitted_grade", False)

    @property
    def calibration(self) -> Calibration:
        about = self._about
        gate = Gate(**about["gate"]) if about.get("gate") and self._form else None
        return Calibration(thresholds=about["thresholds"], trained_photos=about["trained_photos"], gate=gate)

    @property
    def fingerprint(self) -> str:
        return f"{self._about['fingerprint']} {self._form}"

    @property
    def name(self) -> str:
        return self._url

    @property
    def description(self) -> str:
        return f"{self._about['description']}, on a server"

    def _ask(self, route: str, key: str, photos: Sequence[Photo], columns: dict[str, Any], **options: Any) -> list:
        """The answers' lists under `key`, joined. `columns` have a cell for each photo."""
        results: list = []
        for images in _requests(photos):
            done = len(results)
            cells = {name: column[done : done + len(images)] for name, column in columns.items()}
            body = {"images": images, "form": self._form, "language": self._run_style} | cells | options
            answer = self._call(route, body, RETRY)
            if answer["fingerprint"] != self._about["fingerprint"]:
                raise RewardError(f"The server at {self._url} now holds another reward. Restart it as it was.")
            for index, error in enumerate(answer["errors"]):
                if error:
                    raise InputError(f"The server refused {photos[done + index].name}: {error}")
            results += answer[key]
        return results

    def _call(self, route: str, body: dict | None, retry: Retry) -> Any:
        token = web.secret("VQAR_REWARD_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with requests.Session() as session:
            session.trust_env = not web.is_loopback(urlsplit(self._url).hostname or "")  # A proxy would get the token.
            session.mount(self._url, requests.adapters.HTTPAdapter(max_retries=retry))
            try:
                method = "GET" if body is None else "POST"
                response = session.request(method, f"{self._url}/{route}", json=body, headers=headers, timeout=_TIMEOUT)
                if response.status_code == HTTPStatus.OK:
                    return response.json()
            except requests.RequestException as error:
                cause = getattr(error.args[0], "reason", error)
                tries = (retry.total or 0) + 1
                raise RewardError(
                    f"The server at {self._url} failed {tries} times ({cause}). Check that it is running."
                ) from None
        hint = " A chat model's URL ends in /v1." if response.status_code == HTTPStatus.NOT_FOUND else ""
        cause = f"{response.status_code} {response.text[:300].strip()}"
        raise RewardError(f"The server at {self._url} refused the request: {cause}{hint}")


def _verdict(claim: Claim, answer: dict[str, Any]) -> Verdict:
    return Verdict(claim, answer["logit"], answer["vague"], answer["repeats"], tuple(answer["doubts"]))


def _spread_out(claims: Sequence[Claim]) -> str:
    """A text that has each claim in its place."""
    text = ""
    for claim in claims:
        text = text.ljust(claim.start)[: claim.start] + claim.text + text[claim.end :]
    return text


def _requests(photos: Sequence[Photo]) -> Iterator[list[str | int]]:
    """Each photo is sent once in a request, and after that as the index at which it first stands."""
    images: list[str | int] = []
    first_indices: dict[str, int] = {}
    size = 0
    for photo in photos:
        if len(images) == _PAIRS or (size > _BYTES and photo.key not in first_indices):
            yield images
            images = []
            first_indices = {}
            size = 0
        if photo.key in first_indices:
            images.append(first_indices[photo.key])
            continue
        content = photo.content()
        if len(content) > _PHOTO_BYTES:
            raise InputError(f"Photo {photo.name} is over a server's limit of {_PHOTO_BYTES >> 20} MB. Resize it.")
        first_indices[photo.key] = len(images)
        text = base64.b64encode(content).decode()
        images.append(text)
        size += len(text)
    if images:
        yield images
