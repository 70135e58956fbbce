"""The routes of `vqar-reward serve`. A photo arrives as bytes only: the server opens no path and fetches no URL."""

import base64
import binascii
import logging
import math
import re
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

from scipy.special import expit

from vqar_reward import web
from vqar_reward.apps.serving import batcher
from vqar_reward.apps.serving.metrics import Metrics
from vqar_reward.claims.splitting import Claim, split_claims
from vqar_reward.claims.verdicts import Verdict
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, import_extra
from vqar_reward.scorers.claim_verifier import ByClaims, ClaimVerifier, as_score, as_verifier
from vqar_reward.scorers.gate import REJECT_BELOW, SPOT_CHECK_SHARE, Gate
from vqar_reward.scorers.reranking import Bar, Candidate, Choice
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.text.chat_output import answer
from vqar_reward.text.language import ENGLISH
from vqar_reward.text.words import checked

flask = import_extra("flask", "serve", "The server")
import_extra("waitress", "serve", "The server")  # `web.listen` needs it, and its absence should show before the work.

_MEGABYTE = 1024 * 1024
# These bound one request, which is held in memory whole.
MAX_PAIRS = 1024
MAX_BYTES = 64 * _MEGABYTE
_POLL_SECONDS = 0.05  # between looks at whether the server may stop
_CONNECTIONS = batcher.MAX_REQUESTS
_CLIPPED_AT = 10.0  # by OpenRLHF, on either side of zero
# Those that stand for a photo. A prompt has one or a few, and in a query they have become many.
_PHOTO_TOKEN = re.compile(
    r"<\|[^<>]*\|>|<[\w-]*(?:image|img)[\w-]*>|<row_\d+_col_\d+>|\[IMG\w*\]|</?s>|<(?:bos|pad)>", re.I
)

Question = Callable[[Scorer, list[Photo], list[str]], list]


class Server:
    def __init__(self, reward: Scorer, host: str, port: int, token: str | None, language: str = ENGLISH) -> None:
        self.stopping = threading.Event()
        self._connections: dict[int, Any] = {}
        app = make_app(reward, token, host, self.stopping, language)
        # Each connection has a thread and a place in the queue. Further ones wait in the system's backlog.
        limits = {"threads": _CONNECTIONS, "connection_limit": _CONNECTIONS, "backlog": 4096, "channel_timeout": 30}
        # waitress hangs up past this, so Flask refuses first, in words.
        limits["max_request_body_size"] = 8 * MAX_BYTES
        self._listener = web.listen(app, host, port, map=self._connections, asyncore_use_poll=True, **limits)
        self.address = web.address(self._listener, host, port)

    def run(self, when_ready: Callable[[], None] = lambda: None) -> None:
        """Serve until SIGINT, SIGTERM or `stopping`, and then answer what was accepted."""
        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, lambda *_: self.stopping.set())
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        threading.Thread(target=self._listener.run, daemon=True).start()
        when_ready()
        while not self.stopping.is_set() or self._is_answering():
            time.sleep(_POLL_SECONDS)

    def _is_answering(self) -> bool:
        connections = list(self._connections.values())  # It is a copy, since the listener's thread changes them.
        return any(map(web.is_answering, connections))


def make_app(
    reward: Scorer, token: str | None = None, host: str = "127.0.0.1", stopping: Any = None, language: str = ENGLISH
) -> Any:
    """`language` is that of the tuning runs whose requests name none."""
    scorers = {True: reward, False: reward.without_form()}  # by whether form counts
    app = flask.Flask(__name__)
    queue = batcher.Batcher()
    metrics = Metrics(queue.waiting_pairs)
    fingerprint = reward.fingerprint
    if token is None:
        web.trust_own_name_only(app, host)

    def results(pairs: list[batcher.Pair | str], work: batcher.Work) -> list:
        """A pair that could not be read is already its error's text, and keeps its place."""
        try:
            done = iter(queue.results([pair for pair in pairs if not isinstance(pair, str)], work))
        except batcher.Busy:
            flask.abort(429, "The queue is full. Try again in a moment.")
        outcomes = [pair if isinstance(pair, str) else next(done) for pair in pairs]
        for outcome in outcomes:
            metrics.pairs.labels("failed" if isinstance(outcome, str) else "done").inc()
        return outcomes

    def work_for(body: dict, question: Question) -> _Work:
        cost = _cost(body)
        by_claims = _flag(body, "by_claims", False) or cost is not None
        if by_claims and not reward.checks_truth:
            flask.abort(400, "This server's reward checks no claims. Start it with --model strict.")
        return _Work(question, scorers[_flag(body, "form", True)], by_claims, cost, run_style(body))

    def run_style(body: dict) -> str | None:
        """A trainer's samples are held to one language, so that its policy cannot escape the form critic."""
        style = body.get("language", language if _flag(body, "completions", False) else None)
        if not (style is None or isinstance(style, str)):
            flask.abort(400, '`language` is a code such as "en" or "de".')
        return style

    def answers(question: Question) -> list:
        body = _body("images", "captions")
        work = work_for(body, question)
        return results(_pairs(body["images"], _captions(body)), work)

    def reply(outcomes: list, **columns: Callable[[Any], Any]) -> dict:
        """Each column has a cell for each pair, which is null where that has an error."""
        cells: dict[str, Any] = {}
        for name, cell_of in columns.items():
            cells[name] = [None if isinstance(outcome, str) else cell_of(outcome) for outcome in outcomes]
        errors = [outcome if isinstance(outcome, str) else None for outcome in outcomes]
        return cells | {"errors": errors, "fingerprint": fingerprint}

    @app.after_request
    def measure(response: Any) -> Any:
        path = str(flask.request.url_rule or "other")  # Labels that clients chose would grow without bound.
        metrics.requests.labels(path, response.status_code).inc()
        metrics.seconds.labels(path).observe(time.monotonic() - flask.g.started)
        return response

    @app.before_request
    def admit() -> None:
        flask.g.started = time.monotonic()
        sent_token = flask.request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and flask.request.path != "/health" and not web.is_token(sent_token, token):
            flask.abort(401, "Send the token as `Authorization: Bearer TOKEN`, or set VQAR_REWARD_TOKEN.")
        if stopping and stopping.is_set():
            flask.abort(503, "The server is stopping.")
        if (flask.request.content_length or 0) > MAX_BYTES:
            flask.abort(413, f"A request holds {MAX_BYTES // _MEGABYTE} MB at most. Split it, or resize its photos.")

    @app.get("/health")
    def health() -> dict:
        return {"status": "ok"}

    @app.get("/metrics")
    def for_prometheus() -> tuple:
        return metrics.page(flask.request.headers.get("Accept", ""))

    @app.get("/reward")
    def about() -> dict:
        calibration = reward.calibration
        properties: dict[str, Any] = {
            "thresholds": dict(calibration.thresholds),
            "gate": calibration.gate._asdict() if calibration.gate else None,
            "trained_photos": list(calibration.trained_photos),
            "checks_truth": reward.checks_truth,
            "has_fitted_grade": reward.has_fitted_grade,
            "midpoint": reward.midpoint,
        }
        if isinstance(reward, ClaimVerifier | ByClaims):
            properties["prices"] = reward.prices._asdict()
        return {"description": reward.description, "fingerprint": fingerprint, **properties}

    @app.post("/score")
    def score() -> dict:
        return reply(answers(_scores), scores=itemgetter("score"), logits=itemgetter("logit"))

    @app.post("/grade")
    def grade() -> dict:
        return reply(answers(_estimates), grades=itemgetter("grade"), estimates=dict)

    @app.post("/rerank")
    def rerank() -> dict:
        """A photo with a bad candidate gets that error and no choice, since the candidate might have been the best."""
        body = _candidate_lists()
        work = work_for(body, _grades_and_scores)
        bar = Bar(gate=work.gate() if _flag(body, "gate", False) else None)
        groups = [_captions(body | {"captions": group}) for group in body["captions"]]
        photos = [photo for photo, group in zip(_photos(body["images"]), groups, strict=True) for _ in group]
        outcomes = iter(results(_paired(photos, [caption for group in groups for caption in group]), work))
        choices = [_choice(group, list(islice(outcomes, len(group))), bar) for group in groups]
        return reply(choices, choices=dict)

    @app.post("/gate")
    def gate() -> dict:
        body = _body("images", "captions")
        work = work_for(body, _scores)
        stored = work.gate()
        shares = _share(body, "reject_below", REJECT_BELOW), _share(body, "spot_check_share", SPOT_CHECK_SHARE)
        pairs = _pairs(body["images"], _captions(body))
        outcomes = results(pairs, work)
        for pair, outcome in zip(pairs, outcomes, strict=True):
            if not (isinstance(pair, str) or isinstance(outcome, str)):
                photo, caption = pair
                decision = stored.decide(outcome["score"], f"{photo.key} {caption}", *shares)
                outcome.update(decision._asdict())
                metrics.decisions.labels(decision.route, decision.review_reason or "").inc()
                metrics.scores.observe(outcome["score"])
        columns = {f"{name}s": itemgetter(name) for name in ("route", "review_reason", "score")}
        return reply(outcomes, **columns)

    @app.post("/claims")
    def claims() -> dict:
        if not isinstance(reward, ClaimVerifier):
            flask.abort(400, "This server's reward gives no claims. Start it with --model strict.")
        body = _body("images", "captions")
        spans = _body("spans", "images", "captions")["spans"] if "spans" in body else [None] * len(body["captions"])
        asked: list[batcher.Pair | str] = []
        for pair, caption_spans in zip(_pairs(body["images"], body["captions"]), spans, strict=True):
            if isinstance(pair, str):
                asked.append(pair)
            else:
                photo, caption = pair
                asked.append((photo, _claims(caption, caption_spans)))
        outcomes = results(asked, _Work(_verdicts, reward, run_style=run_style(body)))
        return reply(outcomes, claims=lambda verdicts: list(map(_described, verdicts)))

    @app.post("/get_reward")
    def for_openrlhf() -> dict:
        """A query is the prompt and the response. The label is the only place for the photo."""
        body = _body("query", "prompts", "labels")
        captions = [_response(query, prompt) for query, prompt in zip(body["query"], body["prompts"], strict=True)]
        outcomes = results(_pairs(body["labels"], captions), _Work(_grades_and_scores, reward, run_style=language))
        for outcome in outcomes:
            if isinstance(outcome, str):  # OpenRLHF's reply has no place for one pair's error.
                flask.abort(400, outcome)
        grades = [grade for grade, _ in outcomes]
        scores = [score for _, score in outcomes]
        logs = {"vqar_grade": grades, "vqar_score": scores}
        return {"rewards": list(map(_within_clip, grades)), "scores": scores, "extra_logs": logs}

    for code in (400, 401, 404, 405, 413, 429, 500, 503):
        app.register_error_handler(code, lambda error: ({"error": error.description}, error.code))
    return app


@dataclass(frozen=True)
class _Work:
    """What a request asks of a scorer. It is a value, so that requests which ask the same share a batch."""

    question: Question
    reward: Scorer
    by_claims: bool = False
    false_claim_cost: float | None = None
    run_style: str | None = None

    def __call__(self, photos: list[Photo], captions: list[str]) -> list:
        return self.question(self.scorer, photos, captions)

    @property
    def scorer(self) -> Scorer:
        reward = self.reward.for_training(self.run_style) if self.run_style else self.reward
        return as_verifier(reward).by_claims(self.false_claim_cost) if self.by_claims else reward

    def gate(self) -> Gate:
        if self.scorer.calibration.gate is None:
            flask.abort(
                400,
                "There is no gate for these scores. Serve a reward from `vqar-reward calibrate --max-bad-share`, and "
                "leave `form` and `by_claims` as they are.",
            )
        return self.scorer.gate()


def _scores(scorer: Scorer, photos: list[Photo], captions: list[str]) -> list[dict[str, float]]:
    logits = scorer.logits(photos, captions).tolist()
    return [{"logit": logit, "score": float(expit(logit - scorer.midpoint))} for logit in logits]


def _estimates(scorer: Scorer, photos: list[Photo], captions: list[str]) -> list[dict[str, float]]:
    return scorer.estimates(photos, captions).rows()


def _verdicts(scorer: Scorer, photos: list[Photo], claims: list) -> list:
    return as_verifier(scorer).verify(photos, claims)


def _grades_and_scores(scorer: Scorer, photos: list[Photo], captions: list[str]) -> list[tuple[float, float]]:
    aspects = scorer.aspects(photos, captions)
    return list(zip(aspects["grade"].tolist(), aspects["score"].tolist(), strict=True))


def _choice(captions: list[str], outcomes: list, bar: Bar) -> Choice | str:
    candidates: list[Candidate] = []
    for index, (caption, outcome) in enumerate(zip(captions, outcomes, strict=True)):
        if isinstance(outcome, str):
            return outcome
        grade, score = outcome
        candidates.append({"index": index, "caption": caption, "score": score, "grade": grade, "log_prob": None})
    return bar.choice(sorted(candidates, key=itemgetter("grade"), reverse=True))


def _within_clip(grade: float) -> float:
    """The last point before the clip holds all grades from there on, in order. Clipped, the best would tie."""
    excess = abs(grade) - (_CLIPPED_AT - 1)
    return grade if excess <= 0 else math.copysign(_CLIPPED_AT - 1 / (1 + excess), grade)


def _body(*names: str) -> dict:
    body = flask.request.get_json(force=True, silent=True)
    if not (isinstance(body, dict) and all(isinstance(body.get(name), list) for name in names)):
        flask.abort(400, f"Send a JSON object with the lists {', '.join(names)}.")
    if len(body.get("images", ())) == 1:  # One photo serves every caption: a 0 refers to it, as `_pairs` reads them.
        body["images"] = body["images"] + [0] * (len(body[names[-1]]) - 1)
    if len({len(body[name]) for name in names}) > 1:
        flask.abort(400, f"The lists {', '.join(names)} must be equally long.")
    return body


def _candidate_lists() -> dict:
    """The body, whose `captions` have a list for each image. As elsewhere, one image may go with a plain list."""
    body = _body("images", "captions")
    images = body["images"]
    is_one_photo = bool(images) and all(image == 0 for image in images[1:])
    if is_one_photo and not any(isinstance(caption, list) for caption in body["captions"]):
        body = body | {"images": images[:1], "captions": [body["captions"]]}
    if not all(isinstance(group, list) and group for group in body["captions"]):
        flask.abort(400, "`captions` holds a list of one or more candidates for each image.")
    _check_size(sum(map(len, body["captions"])))
    return body


def _share(body: dict, name: str, default: float) -> float:
    value = body.get(name, default)
    if not (type(value) in (int, float) and 0 <= value <= 1):
        flask.abort(400, f"`{name}` is a number from 0 to 1.")
    return value


def _flag(body: dict, name: str, default: bool) -> bool:
    value = body.get(name, default)
    if not isinstance(value, bool):
        flask.abort(400, f"`{name}` is true or false.")
    return value


def _cost(body: dict) -> float | None:
    cost = body.get("false_claim_cost")
    if cost is not None and not (type(cost) in (int, float) and 0 <= cost < math.inf):
        flask.abort(400, "`false_claim_cost` is a number, 0 or more.")
    return cost


def _captions(body: dict) -> list:
    if not _flag(body, "completions", False):
        return body["captions"]
    return [answer(text) if isinstance(text, str) else text for text in body["captions"]]


def _claims(caption: str, spans: Any) -> list[Claim]:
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


def _described(verdict: Verdict) -> dict[str, Any]:
    return {**as_score(verdict), "logit": verdict.logit, "repeats": verdict.repeats, "doubts": verdict.doubts}


def _pairs(images: list, captions: list) -> list[batcher.Pair | str]:
    _check_size(len(captions))
    return _paired(_photos(images), captions)


def _check_size(pairs: int) -> None:
    if pairs > MAX_PAIRS:
        flask.abort(413, f"A request holds {MAX_PAIRS} pairs at most. Split it.")


def _photos(images: list) -> list[Photo | str]:
    photos: list[Photo | str] = []
    for index, image in enumerate(images):
        refers_to_earlier = type(image) is int and 0 <= image < index  # That saves sending a photo twice.
        photos.append(photos[image] if refers_to_earlier else _photo(image, index))
    return photos


def _paired(photos: list[Photo | str], captions: list) -> list[batcher.Pair | str]:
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


def _response(query: Any, prompt: Any) -> str:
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
