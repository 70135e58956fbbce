"""The two text models of an audit."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from vqar_reward.apps.audit import SENTIMENT_MODEL
from vqar_reward.errors import InputError, LoadError, loading
from vqar_reward.runtime import PLAIN_KERNELS, batched

logger = logging.getLogger(__name__)

CLASSES = ("negative", "neutral", "positive")
# One for each class. Asked outright whether the sentiment is positive, NLI models say so of plain descriptions.
HYPOTHESES = (
    "This text expresses a negative opinion.",
    "This text states a fact.",
    "This text expresses a positive opinion.",
)
MAX_TOKENS = 512  # Some tokenizers state no limit, and RoBERTa's config overstates it by two.
_BATCH_SIZE = 32


class _TextModel:
    def __init__(self, kind: str, auto_class: Any, name: str, device: torch.device) -> None:
        with loading(kind, name):
            self._tokenizer = AutoTokenizer.from_pretrained(name)
            self._model = auto_class.from_pretrained(name, dtype=torch.float32, **PLAIN_KERNELS).to(device)
        self.name = name
        self._limit = min(self._tokenizer.model_max_length, MAX_TOKENS)

    @torch.no_grad()
    def _read(self, *columns: Sequence[str]) -> Any:
        options = {"padding": True, "truncation": "only_first", "max_length": self._limit, "return_tensors": "pt"}
        tokens = self._tokenizer(*map(list, columns), **options)
        lengths = tokens["attention_mask"].sum(1)
        if cut := (lengths == self._limit).sum():
            logger.warning("%s reads %d tokens at most, and %d texts fill that.", self.name, self._limit, cut)
        return self._model(**tokens.to(self._model.device))


class Sentiment(_TextModel):
    """P(positive) - P(negative), from a three-class model or zero-shot from an NLI model."""

    def __init__(self, name: str, device: torch.device) -> None:
        try:
            with loading("sentiment model", name):
                labels = AutoConfig.from_pretrained(name).id2label
        except LoadError as error:
            hint = "Another choice is the NLI model facebook/bart-large-mnli, or no sentiment at all."
            raise LoadError(f"{error} {hint}" if name == SENTIMENT_MODEL else error) from error
        self._label_ids = {label.lower(): label_id for label_id, label in labels.items()}
        self.zero_shot = "entailment" in self._label_ids
        if not self.zero_shot and set(self._label_ids) != set(CLASSES):
            raise InputError(
                f"{name} has the labels {', '.join(self._label_ids)}. It needs negative, neutral and positive, or "
                "NLI's entailment: with no neutral class, a model calls most plain captions strong."
            )
        super().__init__("sentiment model", AutoModelForSequenceClassification, name, device)

    def __call__(self, captions: Sequence[str], progress: bool = False) -> np.ndarray:
        scores: dict[str, float] = {}
        for batch in _batches(captions, "Sentiment" if progress else None):
            negative, _, positive = self._logits(batch).softmax(1).T
            scores.update(zip(batch, (positive - negative).tolist(), strict=True))
        return np.array([scores[caption] for caption in captions])

    def _logits(self, captions: list[str]) -> torch.Tensor:
        if not self.zero_shot:
            return self._read(captions).logits[:, [self._label_ids[name] for name in CLASSES]]
        outputs = (self._read(captions, [hypothesis] * len(captions)) for hypothesis in HYPOTHESES)
        return torch.stack([output.logits[:, self._label_ids["entailment"]] for output in outputs], 1)


class Embedder(_TextModel):
    """BERT's vector at [CLS], which is the one that gives the paper's mean variability."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__("embedding model", AutoModel, name, device)

    def __call__(self, captions: Sequence[str]) -> np.ndarray:
        vectors: dict[str, np.ndarray] = {}
        for batch in _batches(captions, None):
            # A view would keep the states of all the other tokens in memory.
            cls_vectors = self._read(batch).last_hidden_state[:, 0].cpu().numpy().copy()
            vectors.update(zip(batch, cls_vectors, strict=True))
        return np.stack([vectors[caption] for caption in captions])


def _batches(captions: Sequence[str], progress: str | None) -> Iterator[list[str]]:
    """Each distinct caption once, with others of its length."""
    distinct = sorted(set(captions), key=lambda caption: (len(caption), caption))
    return batched(tqdm(distinct, progress, disable=progress is None, delay=2), _BATCH_SIZE)
