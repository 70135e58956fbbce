"""Requests from many threads, scored together by one."""

import threading
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import each_pair
from vqar_reward.scorers.base import Scorer

MAX_REQUESTS, MAX_WAITING_PAIRS = 48, 8192
_BATCH_PAIRS = 512


class Busy(Exception):
    """The queue is full."""


class _Request(NamedTuple):
    pairs: list[tuple[Photo, str]]
    form: bool
    answer: Future


class Batcher:
    """Whatever arrives while a batch is being scored joins the next one, so a lone request never waits for company."""

    def __init__(self, reward: Scorer) -> None:
        self._rewards = {True: reward, False: reward.without_form()}
        self._waiting: list[_Request] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def logits(self, pairs: list[tuple[Photo, str]], form: bool) -> list[float | str]:
        """Each pair's logit, or its error."""
        request = _Request(pairs, form, Future())
        with self._changed:
            waiting = len(pairs) + sum(len(other.pairs) for other in self._waiting)
            if len(self._waiting) >= MAX_REQUESTS or waiting > MAX_WAITING_PAIRS:
                raise Busy
            self._waiting.append(request)
            self._changed.notify()
        return request.answer.result()

    def _work(self) -> None:
        while True:
            batch = self._next_batch()
            reward, pairs = self._rewards[batch[0].form], [pair for request in batch for pair in request.pairs]
            try:
                results = iter(each_pair(lambda *both, reward=reward: reward.logits(*both).tolist(), pairs))
                answers = [partial(r.answer.set_result, [next(results) for _ in r.pairs]) for r in batch]
            except Exception as error:  # Such as a GPU out of memory. Those who wait must hear of it.
                answers = [partial(request.answer.set_exception, error) for request in batch]
            with self._changed:
                del self._waiting[: len(batch)]
            for answer in answers:
                answer()

    def _next_batch(self) -> list[_Request]:
        """The oldest requests. They count as waiting until they are answered."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            batch: list[_Request] = []
            size = 0
            for request in self._waiting:
                if batch and (size >= _BATCH_PAIRS or request.form != batch[0].form):
                    break
                batch.append(request)
                size += len(request.pairs)
            return batch
