"""The routes of `vqar-reward serve`. A photo arrives as bytes only: the server opens no path and fetches no URL."""

import base64
import binascii
import logging
import re
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from scipy.special import expit

from vqar_reward import web
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, import_extra
from vqar_reward.scorers.base import Scorer
from vqar_reward.serving import batcher
from vqar_reward.text.chat import answer
from vqar_reward.text.words import checked

flask, _ = (import_extra(name, "serve", "The server") for name in ("flask", "waitress"))

MAX_PAIRS, MAX_BYTES = 1024, 64 << 20  # in a request
_SPECIAL_TOKEN = re.compile(r"<\|[^<>]*\|>|</?s>|<end_of_\w+>|<pad>|<eos>")


class Server:
    def __init__(self, reward: Scorer, host: str, port: int, token: str | None) -> None:
        self.stopping = threading.Event()
        self._connections: dict[int, Any] = {}
        app = make_app(reward, token, host, self.stopping)
        # There are more threads than places in the queue, so that one is always free to say that it is full.
        limits = {"threads": batcher.MAX_REQUESTS + 16, "connection_limit": 512, "max_request_body_size": MAX_BYTES}
        self._listener = web.listen(app, host, port, map=self._connections, asyncore_use_poll=True, **limits)
        self.address = web.address(self._listener, host, port)

    def run(self, when_ready: Callable[[], None] = lambda: None) -> None:
        """Serve until SIGINT, SIGTERM or `stopping`, and then answer what was accepted."""
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, lambda *_: self.stopping.set())
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        threading.Thread(target=self._listener.run, daemon=True).start()
        when_ready()
        while not self.stopping.is_set() or any(map(web.is_answering, list(self._connections.values()))):
            time.sleep(0.05)


def make_app(reward: Scorer, token: str | None = None, host: str = "127.0.0.1", stopping: Any = None) -> Any:
    app, queue, fingerprint = flask.Flask(__name__), batcher.Batcher(reward), reward.fingerprint
    if token is None:
        web.trust_own_name_only(app, host)

    def results(images: list, captions: list, form: bool = True) -> list[float | str]:
        if len(captions) > MAX_PAIRS:
            flask.abort(413, f"A request holds {MAX_PAIRS} pairs at most. Split it.")
        pairs = _pairs(images, captions)
        try:
            scored = iter(queue.logits([pair for pair in pairs if not isinstance(pair, str)], form))
        except batcher.Busy:
            flask.abort(429, "The queue is full. Try again in a moment.")
        return [pair if isinstance(pair, str) else next(scored) for pair in pairs]

    @app.before_request
    def admit() -> None:
        given = flask.request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and flask.request.path != "/health" and not web.is_token(given, token):
            flask.abort(401, "Send the token as `Authorization: Bearer TOKEN`, or set VQAR_REWARD_TOKEN.")
        if stopping and stopping.is_set():
            flask.abort(503, "The server is stopping.")

    @app.get("/health")
    def health() -> dict:
        return {"status": "ok"}

    @app.get("/reward")
    def about() -> dict:
        _, _, thresholds, photos = reward.calibration
        known = {"thresholds": dict(thresholds), "trained_photos": list(photos)}
        return {"description": reward.description, "fingerprint": fingerprint, **known}

    @app.post("/score")
    def score() -> dict:
        body = _body("images", "captions")
        if not isinstance(form := body.get("form", True), bool):
            flask.abort(400, "`form` is true or false.")
        found = results(body["images"], body["captions"], form)
        logits = [None if isinstance(result, str) else result for result in found]
        return {
            "scores": [None if logit is None else float(expit(logit)) for logit in logits],
            "logits": logits,
            "errors": [result if isinstance(result, str) else None for result in found],
            "fingerprint": fingerprint,
        }

    @app.post("/get_reward")
    def for_openrlhf() -> dict:
        """A query is the prompt and the response. The label is the only place for the photo."""
        body = _body("query", "prompts", "labels")
        captions = [_response(*texts) for texts in zip(body["query"], body["prompts"], strict=True)]
        found = results(body["labels"], captions)
        for error in (result for result in found if isinstance(result, str)):  # Its form has no place for one.
            flask.abort(400, error)
        scores = expit(found).tolist()
        return {"rewards": found, "scores": scores, "extra_logs": {"vqar_score": scores}}

    for code in (400, 401, 404, 405, 413, 429, 500, 503):
        app.register_error_handler(code, lambda error: ({"error": error.description}, error.code))
    return app


def _body(*names: str) -> dict:
    body = flask.request.get_json(force=True, silent=True)
    if not (isinstance(body, dict) and all(isinstance(body.get(name), list) for name in names)):
        flask.abort(400, f"Send a JSON object with the lists {', '.join(names)}.")
    if len(body.get("images", ())) == 1:
        body["images"] = body["images"] + [0] * (len(body[names[-1]]) - 1)
    if len({len(body[name]) for name in names}) > 1:
        flask.abort(400, f"The lists {', '.join(names)} must be equally long.")
    return body


def _pairs(images: list, captions: list) -> list[tuple[Photo, str] | str]:
    photos: list[Photo | str] = []
    for at, image in enumerate(images):
        photos.append(photos[image] if type(image) is int and 0 <= image < at else _photo(image, at))
    pairs: list[tuple[Photo, str] | str] = []
    for photo, caption in zip(photos, captions, strict=True):
        try:
            pairs.append(photo if isinstance(photo, str) else (photo, checked(caption)))
        except InputError as error:
            pairs.append(str(error))
    return pairs


def _photo(image: Any, at: int) -> Photo | str:
    try:
        text = re.sub(r"^data:image/[\w.+-]+;base64,", "", image).replace("\n", "")
        photo = Photo(base64.b64decode(text, validate=True), f"number {at}")
        photo.check()
    except InputError as error:
        return str(error)
    except (TypeError, ValueError, binascii.Error):
        return f"Photo number {at} is not base64. Send the file's bytes; a path or a URL is never opened."
    return photo


def _response(query: Any, prompt: Any) -> str:
    if not (isinstance(query, str) and isinstance(prompt, str)):
        flask.abort(400, "Each query and prompt is a text.")
    # The prompt's one placeholder for the photo may have become many in the query.
    whole, start = (" ".join(_SPECIAL_TOKEN.sub(" ", text).split()) for text in (query, prompt))
    if not whole.startswith(start):
        flask.abort(400, "A query must start with its prompt, or the caption cannot be told from it.")
    return answer(whole.removeprefix(start).strip())
