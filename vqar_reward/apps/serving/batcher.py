"""Requests from many threads, scored together by one."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import each_pair

# These bound the queue, whose photos are all in memory.
MAX_REQUESTS = 512
MAX_WAITING_PAIRS = 8192
_BATCH_PAIRS = 512  # A batch takes no more requests once it has this many, since all of them wait for its end.

Pair = tuple[Photo, Any]  # with a caption, or its claims
Work = Callable[[list[Photo], list[Any]], list]


class Busy(Exception):
    """The queue is full."""


class _Request(NamedTuple):
    pairs: list[Pair]
    work: Work
    answer: Future


class Batcher:
    """Whatever arrives while a batch is being scored joins the next one, so a lone request never waits for company."""

    def __init__(self) -> None:
        self._waiting: list[_Request] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def results(self, pairs: list[Pair], work: Work) -> list:
        """What `work` gives for each pair, or the pair's error as text. Requests with equal works share a batch."""
        request = _Request(pairs, work, Future())
        with self._changed:
            waiting = len(pairs) + self.waiting_pairs()
            if len(self._waiting) >= MAX_REQUESTS or waiting > MAX_WAITING_PAIRS:
                raise Busy
            self._waiting.append(request)
            self._changed.notify()
        return request.answer.result()

    def waiting_pairs(self) -> int:
        with self._changed:  # Its lock is re-entrant.
            return sum(len(request.pairs) for request in self._waiting)

    def _work(self) -> None:
        while True:
            batch = self._next_batch()
            work = batch[0].work
            pairs = [pair for request in batch for pair in request.pairs]
            try:
                results = iter(each_pair(work, pairs))
                answers = []
                for request in batch:
                    request_results = [next(results) for _ in request.pairs]
                    answers.append(partial(request.answer.set_result, request_results))
            except Exception as error:  # Such as a GPU out of memory. Those who wait must hear of it.
                answers = [partial(request.answer.set_exception, error) for request in batch]
            # They leave the queue before they are answered, so that a client which asks again at once finds room.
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
                if batch and (size >= _BATCH_PAIRS or request.work != batch[0].work):
                    break
                batch.append(request)
                size += len(request.pairs)
            return batch
