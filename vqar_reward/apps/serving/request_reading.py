"""Read and check a request's body. A photo arrives as bytes only: the server opens no path and fetches no URL."""

import base64
import binascii
import math
import re
from typing import Any

from vqar_reward.apps.serving import batcher
from vqar_reward.claims.splitting import Claim, split_claims
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, import_extra
from vqar_reward.text.chat_output import answer
from vqar_reward.text.words import checked

flask = import_extra("flask", "serve", "The server")

_MEGABYTE = 1024 * 1024
# These bound one request, which is held in memory whole.
MAX_PAIRS = 1024
MAX_BYTES = 64 * _MEGABYTE
# Those that stand for a photo. A prompt has one or a few, and in a query they have become many.
_PHOTO_TOKEN = re.compile(
    r"<\|[^<>]*\|>|<[\w-]*(?:image|img)[\w-]*>|<row_\d+_col_\d+>|\[IMG\w*\]|</?s>|<(?:bos|pad)>", re.I
)


def check_length() -> None:
    if (flask.request.content_length or 0) > MAX_BYTES:
        flask.abort(413, f"A request holds {MAX_BYTES // _MEGABYTE} MB at most. Split it, or resize its photos.")


def read_body(*names: str) -> dict:
    body = flask.request.get_json(force=True, silent=True)
    if not (isinstance(body, dict) and all(isinstance(body.get(name), list) for name in names)):
        flask.abort(400, f"Send a JSON object with the lists {', '.join(names)}.")
    if len(body.get("images", ())) == 1:  # One photo serves every caption: for `read_photos`, a 0 refers to it.
        body["images"] = body["images"] + [0] * (len(body[names[-1]]) - 1)
    if len({len(body[name]) for name in names}) > 1:
        flask.abort(400, f"The lists {', '.join(names)} must be equally long.")
    return body


def read_candidate_lists() -> dict:
    """The body, whose `captions` have a list for each image. As elsewhere, one image may go with a plain list."""
    body = read_body("images", "captions")
    images = body["images"]
    is_one_photo = bool(images) and all(image == 0 for image in images[1:])
    if is_one_photo and not any(isinstance(caption, list) for caption in body["captions"]):
        body = body | {"images": images[:1], "captions": [body["captions"]]}
    if not all(isinstance(group, list) and group for group in body["captions"]):
        flask.abort(400, "`captions` holds a list of one or more candidates for each image.")
    _check_size(sum(map(len, body["captions"])))
    return body


def read_share(body: dict, name: str, default: float) -> float:
    value = body.get(name, default)
    if not (type(value) in (int, float) and 0 <= value <= 1):
        flask.abort(400, f"`{name}` is a number from 0 to 1.")
    return value


def read_flag(body: dict, name: str, default: bool) -> bool:
    value = body.get(name, default)
    if not isinstance(value, bool):
        flask.abort(400, f"`{name}` is true or false.")
    return value


def read_cost(body: dict) -> float | None:
    cost = body.get("false_claim_cost")
    if cost is not None and not (type(cost) in (int, float) and 0 <= cost < math.inf):
        flask.abort(400, "`false_claim_cost` is a number, 0 or more.")
    return cost


def read_captions(body: dict) -> list:
    if not read_flag(body, "completions", False):
        return body["captions"]
    return [answer(text) if isinstance(text, str) else text for text in body["captions"]]


def read_claims(caption: str, spans: Any) -> list[Claim]:
    if spans is None:
        return split_claims(caption)
    try:
        claims = [Claim(caption[start:end], start, end) for start, end in spans]
    except (TypeError, ValueError):
        flask.abort(400, "`spans` holds a list of [start, end] for each caption.")
    is_outside = any(not 0 <= claim.start < claim.end <= len(caption) for claim in claims)
    if is_outside or sum(len(claim.text) for claim in claims) > len(caption):
        flask.abort(400, "A caption's spans must lie within it, and apart.")
    return claims


def read_pairs(images: list, captions: list) -> list[batcher.Pair | str]:
    _check_size(len(captions))
    return paired(read_photos(images), captions)


def _check_size(pairs: int) -> None:
    if pairs > MAX_PAIRS:
        flask.abort(413, f"A request holds {MAX_PAIRS} pairs at most. Split it.")


def read_photos(images: list) -> list[Photo | str]:
    photos: list[Photo | str] = []
    for index, image in enumerate(images):
        refers_to_earlier = type(image) is int and 0 <= image < index  # That saves sending a photo twice.
        photos.append(photos[image] if refers_to_earlier else _photo(image, index))
    return photos


def paired(photos: list[Photo | str], captions: list) -> list[batcher.Pair | str]:
    pairs: list[batcher.Pair | str] = []
    for photo, caption in zip(photos, captions, strict=True):
        try:
            pairs.append(photo if isinstance(photo, str) else (photo, checked(caption)))
        except InputError as error:
            pairs.append(str(error))
    return pairs


def _photo(image: Any, index: int) -> Photo | str:
    try:
        text = re.sub(r"^data:image/[\w.+-]+;base64,", "", image).replace("\n", "")
        photo = Photo(base64.b64decode(text, validate=True), f"number {index}")
        photo.check()
    except InputError as error:
        return str(error)
    except (TypeError, ValueError, binascii.Error):
        return f"Photo number {index} is not base64. Send the file's bytes; a path or a URL is never opened."
    return photo


def read_response(query: Any, prompt: Any) -> str:
    if not (isinstance(query, str) and isinstance(prompt, str)):
        flask.abort(400, "Each query and prompt is a text.")
    query_text = _PHOTO_TOKEN.sub("", query)
    unspaced_prompt = "".join(_PHOTO_TOKEN.sub("", prompt).split())
    # Decoding also changes the spaces around those tokens. The response keeps its own, since lines part its claims.
    non_space_indices = [index for index, char in enumerate(query_text) if not char.isspace()]
    prompt_indices = non_space_indices[: len(unspaced_prompt)]
    if "".join(query_text[index] for index in prompt_indices) != unspaced_prompt:
        flask.abort(400, "A query must start with its prompt, or the caption cannot be told from it.")
    response_start = prompt_indices[-1] + 1 if prompt_indices else 0
    return answer(query_text[response_start:]).strip()
