"""The routes of `vqar-reward serve`."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
from scipy.special import expit

from vqar_reward import web
from vqar_reward.apps.serving import batcher
from vqar_reward.apps.serving.metrics import Metrics
from vqar_reward.apps.serving.request_reading import (
    MAX_BYTES,
    check_length,
    paired,
    read_body,
    read_candidate_lists,
    read_captions,
    read_claims,
    read_cost,
    read_flag,
    read_pairs,
    read_photos,
    read_response,
    read_share,
)
from vqar_reward.claims.verdicts import Verdict
from vqar_reward.data.images import Photo
from vqar_reward.errors import import_extra
from vqar_reward.scorers.claim_verifier import ByClaims, ClaimVerifier, as_score, as_verifier
from vqar_reward.scorers.gate import REJECT_BELOW, SPOT_CHECK_SHARE, Gate
from vqar_reward.scorers.reranking import Bar, Choice, best_first
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.text.language import ENGLISH

flask = import_extra("flask", "serve", "The server")
import_extra("waitress", "serve", "The server")  # `web.listen` needs it, and its absence should show before the work.

_POLL_SECONDS = 0.05  # between looks at whether the server may stop
_CONNECTIONS = batcher.MAX_REQUESTS
_CLIPPED_AT = 10.0  # by OpenRLHF, on either side of zero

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
        cost = read_cost(body)
        by_claims = read_flag(body, "by_claims", False) or cost is not None
        if by_claims and not reward.checks_truth:
            flask.abort(400, "This server's reward checks no claims. Start it with --model strict.")
        return _Work(question, scorers[read_flag(body, "form", True)], by_claims, cost, run_style(body))

    def run_style(body: dict) -> str | None:
        """A trainer's samples are held to one language, so that its policy cannot escape the form critic."""
        style = body.get("language", language if read_flag(body, "completions", False) else None)
        if not (style is None or isinstance(style, str)):
            flask.abort(400, '`language` is a code such as "en" or "de".')
        return style

    def answers(question: Question) -> list:
        body = read_body("images", "captions")
        work = work_for(body, question)
        return results(read_pairs(body["images"], read_captions(body)), work)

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
        check_length()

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
        body = read_candidate_lists()
        work = work_for(body, _grades_and_scores)
        bar = Bar(gate=work.gate() if read_flag(body, "gate", False) else None)
        groups = [read_captions(body | {"captions": group}) for group in body["captions"]]
        photos = [photo for photo, group in zip(read_photos(body["images"]), groups, strict=True) for _ in group]
        outcomes = iter(results(paired(photos, [caption for group in groups for caption in group]), work))
        choices = [_choice(group, list(islice(outcomes, len(group))), bar) for group in groups]
        return reply(choices, choices=dict)

    @app.post("/gate")
    def gate() -> dict:
        body = read_body("images", "captions")
        work = work_for(body, _scores)
        stored = work.gate()
        shares = read_share(body, "reject_below", REJECT_BELOW), read_share(body, "spot_check_share", SPOT_CHECK_SHARE)
        pairs = read_pairs(body["images"], read_captions(body))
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
        body = read_body("images", "captions")
        spans = read_body("spans", "images", "captions")["spans"] if "spans" in body else [None] * len(body["captions"])
        asked: list[batcher.Pair | str] = []
        for pair, caption_spans in zip(read_pairs(body["images"], body["captions"]), spans, strict=True):
            if isinstance(pair, str):
                asked.append(pair)
            else:
                photo, caption = pair
                asked.append((photo, read_claims(caption, caption_spans)))
        outcomes = results(asked, _Work(_verdicts, reward, run_style=run_style(body)))
        return reply(outcomes, claims=lambda verdicts: list(map(_described, verdicts)))

    @app.post("/get_reward")
    def for_openrlhf() -> dict:
        """A query is the prompt and the response. The label is the only place for the photo."""
        body = read_body("query", "prompts", "labels")
        captions = [read_response(query, prompt) for query, prompt in zip(body["query"], body["prompts"], strict=True)]
        outcomes = results(read_pairs(body["labels"], captions), _Work(_grades_and_scores, reward, run_style=language))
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


def _described(verdict: Verdict) -> dict[str, Any]:
    return {**as_score(verdict), "logit": verdict.logit, "repeats": verdict.repeats, "doubts": verdict.doubts}


def _choice(captions: list[str], outcomes: list, bar: Bar) -> Choice | str:
    if errors := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        return errors[0]
    grades, scores = np.array(outcomes).T
    return bar.choice(best_first(captions, scores, grades))


def _within_clip(grade: float) -> float:
    """The last point before the clip holds all grades from there on, in order. Clipped, the best would tie."""
    excess = abs(grade) - (_CLIPPED_AT - 1)
    return grade if excess <= 0 else math.copysign(_CLIPPED_AT - 1 / (1 + excess), grade)
