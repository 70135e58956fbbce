"""A reward function for EasyR1, which shows it only the answer column. Put each photo's path, URL or base64 there.

    worker.reward.reward_function=easyr1_reward.py:compute_score \\
        worker.reward.reward_function_kwargs.url=http://HOST:PORT

Start `vqar-reward serve --model strict` first. This file needs only the standard library, so copy it where you like.
"""

import base64
import http.client
import io
import json
import os
import time
import urllib.error
import urllib.request
from functools import lru_cache
from pathlib import Path
from typing import Any

PAUSES = (1, 2, 4, 8, 15, 15, 15, 15, 15, 15, 15)  # seconds between tries, which outlast a server's restart
_PNG_MODES = "1", "L", "LA", "I;16", "P", "RGB", "RGBA"  # A picture of another mode is sent as RGB.
_BASE64_STARTS = "data:", "/9j/", "iVBOR", "R0lGOD", "UklGR"  # of a data URL, and of a JPEG, PNG, GIF and WebP file
REWARD_NAME = "vqar"
REWARD_TYPE = "batch"
_PAIRS = 8  # in a request, which keeps it within the server's size limit


def compute_score(reward_inputs: list[dict[str, Any]], url: str = "http://127.0.0.1:8000") -> list[dict[str, float]]:
    rewards = []
    for start in range(0, len(reward_inputs), _PAIRS):
        rows = reward_inputs[start : start + _PAIRS]
        rewards += _rewards(url, [row["ground_truth"] for row in rows], [row["response"] for row in rows])
    return [{"overall": reward} for reward in rewards]


def _rewards(url: str, images: list[Any], completions: list[str]) -> list[float]:
    """The server's grades. A failure raises, after two minutes of trying, and never becomes a reward."""
    encoded = [base64.b64encode(_content(image)).decode() for image in images]
    body = {"images": encoded, "captions": completions, "completions": True}
    request = urllib.request.Request(f"{url.rstrip('/')}/grade", json.dumps(body).encode())
    if token := os.environ.get("VQAR_REWARD_TOKEN", "").strip():
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A proxy would get the token.
    for pause in (*PAUSES, 0):
        try:
            with opener.open(request, timeout=600) as response:
                answer = json.load(response)
            break
        except (OSError, http.client.HTTPException) as error:
            cause = error
            if isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429:
                raise RuntimeError(f"The VQAR server refused the request: {error.read().decode()}") from None
            time.sleep(pause)
    else:
        raise RuntimeError(f"The VQAR server at {url} did not answer ({cause}). Check that it is running.")
    if errors := [error for error in answer["errors"] if error]:
        raise RuntimeError(f"The VQAR server refused a pair: {errors[0]}")
    return answer["grades"]


def _content(image: Any) -> bytes:
    """Of a path, a URL, bytes, base64, a PIL image or a `datasets` image cell, alone or in a list of one."""
    if isinstance(image, (list, tuple)):
        (image,) = image
    if isinstance(image, dict):
        image = image.get("bytes") or image["path"]
    if isinstance(image, bytes):
        return image
    if hasattr(image, "save"):
        picture = image if image.mode in _PNG_MODES else image.convert("RGB")
        file = io.BytesIO()
        picture.save(file, "PNG", exif=image.getexif())
        return file.getvalue()
    name = os.fspath(image).strip()
    if name.startswith(("http://", "https://")):
        return _downloaded(name)
    if name.startswith(_BASE64_STARTS):
        return base64.b64decode(name.rpartition(",")[2])
    path = Path(name).expanduser()
    if not path.exists():  # ms-swift then looks there.
        path = Path(os.environ.get("ROOT_IMAGE_DIR", "")).expanduser() / path
    return path.read_bytes()


@lru_cache(maxsize=64)  # Each photo has several completions.
def _downloaded(url: str) -> bytes:
    for pause in (*PAUSES[:3], 0):
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                return response.read()
        except (OSError, http.client.HTTPException) as error:
            cause = error
            time.sleep(pause)
    raise RuntimeError(f"The photo at {url} cannot be downloaded ({cause}). Check the dataset's URL.")
