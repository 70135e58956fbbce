"""What the frozen vectors say about a pair, before any human rating is consulted."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from vqar_reward.reward.config import TERMS, VQARConfig
from vqar_reward.runtime import to_device
from vqar_reward.text.words import content_words

CAPTION_AXES = 32  # the principal axes of the training captions that are stored, along which drift is measured


class Evidence(NamedTuple):
    """One row for each pair."""

    photos: Tensor  # centred unit vectors
    captions: Tensor
    terms: Tensor  # (pairs, len(TERMS))
    labels: Tensor  # (pairs, object labels), as indices into the vocabulary
    label_weights: Tensor
    label_matches: Tensor  # each label's similarity to the caption

    def rows(self, rows: Tensor) -> "Evidence":
        return Evidence(*(column[rows] for column in self))


def word_prompt(word: str) -> str:
    return f"a photo of {word}"


def centred(vectors: Tensor, mean: Tensor) -> Tensor:
    """SigLIP's vectors of one kind share a large component, which makes some match everything. Remove it."""
    return F.normalize(vectors - mean, dim=-1)


class Alignment(nn.Module):
    """Tags a photo with object labels, and compares photo, labels, caption and single words. Pretraining fills it."""

    photo_mean: Tensor
    caption_mean: Tensor
    word_mean: Tensor
    word_vectors: Tensor  # centred
    photo_to_caption: Tensor
    word_support: Tensor  # slope and intercept, from similarity to the logit that a word belongs to the photo
    caption_axes: Tensor  # principal axes of the training captions, each divided by its standard deviation

    def __init__(self, config: VQARConfig) -> None:
        super().__init__()
        self._word_indices = {word: index for index, word in enumerate(config.vocabulary)}
        self._noun_count = config.nouns
        self._sharpness = config.word_sharpness
        self._label_count = max(0, min(config.object_labels, config.nouns - 1))  # One more noun marks the cut.
        for name in ("photo_mean", "caption_mean", "word_mean"):
            self.register_buffer(name, torch.zeros(config.width))
        self.register_buffer("word_vectors", torch.zeros(len(config.vocabulary), config.width))
        self.register_buffer("photo_to_caption", torch.eye(config.width))
        self.register_buffer("word_support", torch.tensor([1.0, 0.0]))
        self.register_buffer("caption_axes", torch.zeros(CAPTION_AXES, config.width))

    def forward(
        self, photo_vectors: Tensor, caption_vectors: Tensor, texts: Sequence[str], masked: int = 0
    ) -> Evidence:
        photos = centred(photo_vectors, self.photo_mean)
        captions = centred(caption_vectors, self.caption_mean)
        photo_words = photos @ self.word_vectors.T
        labels, weights = _top_labels(photo_words[:, : self._noun_count], self._label_count)
        weights[:, :masked] = 0
        matches = (captions @ self.word_vectors[: self._noun_count].T).gather(1, labels)
        word_sets = [set(content_words(text)) for text in texts]
        terms = {
            "cosine": (photo_vectors * caption_vectors).sum(1),
            "photo_caption": (F.normalize(photos @ self.photo_to_caption, dim=-1) * captions).sum(1),
            "labels_photo": (weights * photo_words.gather(1, labels)).sum(1),
            "labels_caption": (weights * matches).sum(1),
            "attended_label": (attend(self._sharpness * matches, weights) * matches).sum(1),
            "weakest_word": self._weakest_word(photo_words, word_sets),
            "length": to_device([len(words) for words in word_sets], photos.device).float().log1p(),
            "photo_hubness": photo_vectors @ self.caption_mean,
        }
        return Evidence(photos, captions, torch.stack([terms[name] for name in TERMS], 1), labels, weights, matches)

    def tag(self, photo_vectors: Tensor) -> list[list[str]]:
        """Each photo's object labels, best first."""
        similarities = centred(photo_vectors, self.photo_mean) @ self.word_vectors[: self._noun_count].T
        labels, _ = _top_labels(similarities, self._label_count)
        vocabulary = list(self._word_indices)
        return [[vocabulary[index] for index in photo_labels] for photo_labels in labels.tolist()]

    def support(self, photo_vector: Tensor, word_vectors: Tensor) -> Tensor:
        """The probability that each word describes this photo rather than another."""
        similarity = centred(word_vectors, self.word_mean) @ centred(photo_vector, self.photo_mean)
        return (self.word_support[0] * similarity + self.word_support[1]).sigmoid()

    def total_support(self, photo_vectors: Tensor, word_lists: Sequence[Sequence[str]]) -> Tensor:
        """For each photo, `support` summed over those of its words that are in the vocabulary."""
        similarities = centred(photo_vectors, self.photo_mean) @ self.word_vectors.T
        is_used = torch.zeros(similarities.shape)
        for row, words in enumerate(word_lists):
            is_used[row, self._known_indices(words)] = 1
        support = (self.word_support[0] * similarities + self.word_support[1]).sigmoid()
        return (support * to_device(is_used, support.device)).sum(1)

    def places(self, caption_vectors: Tensor) -> Tensor:
        """Where each caption lies along the principal axes of the training captions, in standard deviations."""
        return (caption_vectors - self.caption_mean) @ self.caption_axes.T

    def _known_indices(self, words: Iterable[str]) -> list[int]:
        return [self._word_indices[word] for word in words if word in self._word_indices]

    def _weakest_word(self, photo_words: Tensor, word_sets: list[set[str]]) -> Tensor:
        """A soft minimum of the words' support. It reads all of a caption, however long; 0 with no known word."""
        by_caption = [torch.tensor(sorted(self._known_indices(words)), dtype=torch.long) for words in word_sets]
        indices = to_device(pad_sequence(by_caption, batch_first=True, padding_value=-1), photo_words.device)
        is_word = indices >= 0
        similarities = photo_words.gather(1, indices.clamp(min=0))
        doubt = (-self._sharpness * similarities).exp() * is_word
        count = is_word.sum(1)
        soft_minimum = -(doubt.sum(1) / count).log() / self._sharpness
        return soft_minimum.where(count > 0, 0.0)


def attend(logits: Tensor, weights: Tensor) -> Tensor:
    """Attention from a caption to a photo's labels, which favours the labels that it names."""
    return (logits + weights.clamp(min=1e-30).log()).softmax(1)


def _top_labels(similarities: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Weights fall to zero at the cut, so that rounding, which can swap the last label, cannot move a score."""
    values, labels = similarities.topk(min(count + 1, similarities.shape[1]))
    return labels[:, :count], F.normalize(values[:, :count] - values[:, count:], p=1, dim=1)
