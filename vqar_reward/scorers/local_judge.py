"""A judge in this process."""

from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.errors import InputError
from vqar_reward.frozen.chat_model import ChatModel
from vqar_reward.runtime import batched, choose_device, encoder_dtype
from vqar_reward.scorers import questions
from vqar_reward.scorers.chat_judge import ChatJudge, Request

_PHOTOS_AT_ONCE = 8  # Their answers are then kept, and progress shows.


class LocalJudge(ChatJudge):
    """It reads how likely the model's reply is to begin with yes and with no, and generates nothing."""

    kind = "judge"

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        **options: Any,
    ) -> None:
        self.model = ChatModel(name, revision, choose_device(device), encoder_dtype(dtype), **options)
        self.revision = self.model.revision
        self._spellings = self.model.tokens_that_spell(questions.ANSWERS)
        if {spelling.strip().lower() for spelling in self._spellings.values()} != set(questions.ANSWERS):
            raise InputError(f"{name} has no single tokens for yes and no. Serve it, and pass its URL.")
        self._answers = self.model.cache_for(f"answers {questions.VERSION}")

    def answer(self, requests: Mapping[str, Request], progress: bool) -> dict[str, float]:
        by_photo = defaultdict(list)
        for request in requests.values():
            by_photo[request.photo.key].append(request)
        logits: dict[str, float] = {}
        with tqdm(desc="Asking", total=len(requests), unit=" claims", disable=not progress, delay=2) as bar:
            for groups in batched(by_photo.values(), _PHOTOS_AT_ONCE):
                batch = [request for group in groups for request in group]
                answers = self._answers.get(batch, attrgetter("key"), self._ask, len(batch))
                logits |= {request.key: logit.item() for request, logit in zip(batch, answers, strict=True)}
                bar.update(len(batch))
        return logits

    @property
    def photo_needs(self) -> PhotoNeeds:
        return self.model.photo_needs

    @property
    def fingerprint(self) -> str:
        return f"{self.model.identity} {questions.VERSION}"

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def description(self) -> str:
        return f"{self.model.description}, asked about each claim"

    def _ask(self, requests: list[Request]) -> Tensor:
        photos = [request.photo for request in requests]
        messages = [request.question.text for request in requests]
        logits = self.model.first_token_logits(photos, messages, list(self._spellings))
        if not logits.isfinite().all():
            raise InputError(f"{self.description}, gave answers that are not finite. Use bfloat16 or float32.")
        odds = [questions.log_odds(list(zip(self._spellings.values(), row, strict=True))) for row in logits.tolist()]
        return torch.tensor(odds)[:, None]
