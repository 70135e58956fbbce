"""A reward function for verl. Each row's `extra_info` needs an `image`.

    reward.custom_reward_function.path=verl_reward.py \\
        +reward.custom_reward_function.reward_kwargs.model=http://HOST:PORT

Start `vqar-reward serve --model strict` first. This file needs only the standard library, so copy it where you like.
"""

import base64
import http.client
import io
import json
import os
import threading
import time
import urllib.error
import urllib.request
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

PAUSES = (1, 2, 4, 8, 15, 15, 15, 15, 15, 15, 15)  # seconds between tries, which outlast a server's restart
_PNG_MODES = "1", "L", "LA", "I;16", "P", "RGB", "RGBA"  # A picture of another mode is sent as RGB.
_BASE64_STARTS = "data:", "/9j/", "iVBOR", "R0lGOD", "UklGR"  # of a data URL, and of a JPEG, PNG, GIF and WebP file
_LOADING = threading.Lock()  # verl calls from many threads, which must share one model.


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, model: str = "strict", **_: Any
) -> float:
    """`model` is the server's URL. Any other name is loaded in this process, which then needs vqar-reward."""
    if not extra_info or "image" not in extra_info:
        raise ValueError("The VQAR reward needs the photo. Put it in each row's extra_info, as `image`.")
    if model.startswith(("http://", "https://")):
        return _rewards(model, [extra_info["image"]], [solution_str])[0]
    with _LOADING:
        reward = _loaded(model)
    return reward(completions=[solution_str], image=[_content(extra_info["image"])])[0]


@cache
def _loaded(model: str) -> Any:
    from vqar_reward import load_reward

    return load_reward(model).as_trl_reward()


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
