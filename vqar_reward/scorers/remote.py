"""A reward that `vqar-reward serve` holds, perhaps on another machine."""

import base64
import copy
import json
import os
import time
import urllib.request
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, LoadError
from vqar_reward.scorers.base import Calibration, Scorer

PAUSES = (0.5, 1, 2, 4)  # seconds between tries
_TIMEOUT = 600
_PAIRS, _BYTES = 256, 16 << 20  # A request is closed at either, well inside the server's limits.


class Remote(Scorer):
    """A call that fails raises, and never becomes a score. The token is read from VQAR_REWARD_TOKEN."""

    kind = "vqar"

    def __init__(self, url: str, baseline: Callable[[], Scorer]) -> None:
        self._url, self._form, self.baseline = url.rstrip("/"), True, baseline
        self._about = self._call("reward")

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        logits: list[float] = []
        for images in _requests(photos):
            done = len(logits)
            answer = self._call(
                "score", {"images": images, "captions": captions[done:][: len(images)], "form": self._form}
            )
            if answer["fingerprint"] != self._about["fingerprint"]:
                raise LoadError(
                    f"The server at {self._url} now holds another reward. Restart it with the same --model."
                )
            for at, error in ((at, error) for at, error in enumerate(answer["errors"]) if error):
                raise InputError(f"The server refused {photos[done + at].name}: {error}")
            logits += answer["logits"]
        return np.array(logits, np.float32)

    def without_form(self) -> "Remote":
        view = copy.copy(self)
        view._form = False
        return view

    @property
    def calibration(self) -> Calibration:
        return Calibration(thresholds=self._about["thresholds"], trained_photos=self._about["trained_photos"])

    @property
    def fingerprint(self) -> str:
        return f"{self._about['fingerprint']} {self._form}"

    @property
    def name(self) -> str:
        return self._url

    @property
    def description(self) -> str:
        return f"{self._about['description']}, on a server"

    def _call(self, route: str, body: dict | None = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/{route}", content, {"Content-Type": "application/json"})
        if token := os.environ.get("VQAR_REWARD_TOKEN"):
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        for pause in (*PAUSES, 0):
            try:
                with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                    return json.load(response)
            except HTTPError as error:
                cause = f"{error.code} {error.read(300).decode(errors='replace').strip()}"
                if error.code < HTTPStatus.INTERNAL_SERVER_ERROR and error.code != HTTPStatus.TOO_MANY_REQUESTS:
                    raise LoadError(f"The server at {self._url} refused the request: {cause}") from None
            except (OSError, HTTPException, ValueError) as error:
                cause = str(error)
            time.sleep(pause)
        raise LoadError(
            f"The server at {self._url} failed {len(PAUSES) + 1} times ({cause}). Check that it is running."
        )


def _requests(photos: list[Photo]) -> Iterator[list[str | int]]:
    """Each photo is sent once in a request, and after that as the place where it first stands."""
    images: list[str | int] = []
    places: dict[str, int] = {}
    size = 0
    for photo in photos:
        if len(images) == _PAIRS or (size > _BYTES and photo.key not in places):
            yield images
            images, places, size = [], {}, 0
        if photo.key in places:
            images.append(places[photo.key])
        else:
            places[photo.key], text = len(images), base64.b64encode(photo.content()).decode()
            images.append(text)
            size += len(text)
    yield images
