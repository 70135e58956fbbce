"""What the grade reads of a caption. Most of it is counted from the words and from the verdicts on its claims."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vqar_reward import ragged
from vqar_reward.claims.verdicts import Verdict, adds_something, new_words
from vqar_reward.data.images import Photo
from vqar_reward.frozen.verifier import ClaimStates
from vqar_reward.reward.form_critic import SentenceForm
from vqar_reward.reward.probes import rows_of_new_words
from vqar_reward.reward.topic import Topic
from vqar_reward.runtime import to_device
from vqar_reward.text.words import FUNCTION_WORDS, normalise, stem, words


class WordCounts(NamedTuple):
    """A claim *tells* something unless it is vague or a repeat. A word is *new* at its first use in such a claim."""

    words: float
    idle_words: float  # in claims that tell nothing
    new_words: float
    repeated_words: float  # content words that come again in a telling claim
    trusted_words: float  # the new ones, each by the probability that its claim is true
    doubted_words: float  # all words, each by the probability that it lies in a false phrase
    false_claims: float  # all claims, each by the probability that it is false


class Telling(NamedTuple):
    """A caption without its filler. Only this part can earn, while a falsehood is charged wherever it stands."""

    text: str  # normalised. Where nothing is left, it is the whole caption, since the backbone must read something.
    new_words: list[str]
    is_new: list[list[bool]]  # for each word of each claim
    counts: WordCounts


class GradeEvidence(NamedTuple):
    """A row for each pair."""

    counts: Tensor  # the fields of `WordCounts`
    supported_words: Tensor  # the new words, each by how well the backbone finds it in the photo
    named_objects: Tensor  # of the photo's object labels
    word_states: Tensor  # summed over the new words: the verifier's states, or without one the backbone's embeddings
    cosine: Tensor  # of the telling text
    topic: Tensor  # the heads' logit for it
    form_penalty: Tensor  # summed over the sentences
    fluency: Tensor  # the probability that the worst sentence is well formed

    def counted(self, name: str) -> Tensor:
        return self.counts[:, WordCounts._fields.index(name)]

    def to(self, device: torch.device) -> "GradeEvidence":
        return GradeEvidence(*(part.to(device) for part in self))


def gather_evidence(
    photos: Sequence[Photo],
    captions: Sequence[str],
    verdicts: Sequence[Sequence[Verdict]],
    states: ClaimStates | None,
    topic: Topic,
    form: SentenceForm,
) -> GradeEvidence:
    """`states` are the verifier's, for the claims of `verdicts`. Without them, a word's state is its embedding."""
    backbone = topic.backbone
    telling_parts = list(map(telling_part, captions, verdicts))
    texts = [part.text for part in telling_parts]
    told_words = [part.new_words for part in telling_parts]

    if states is None:
        word_states = backbone.word_embeddings([word for caption_words in told_words for word in caption_words])
        new_rows: ragged.Groups = ragged.consecutive(map(len, told_words))
    else:
        word_states = states.words
        new_rows = _new_rows(verdicts, telling_parts, states)

    photo_vectors = backbone.photos(photos)
    labels = topic.alignment.tag(photo_vectors)
    named_objects = []
    for caption_words, photo_labels in zip(told_words, labels, strict=True):
        shared_stems = set(map(stem, caption_words)) & set(map(stem, photo_labels))
        named_objects.append(float(len(shared_stems)))
    return GradeEvidence(
        counts=to_device(torch.tensor([part.counts for part in telling_parts], dtype=torch.float32), backbone.device),
        supported_words=topic.alignment.total_support(photo_vectors, told_words),
        named_objects=to_device(named_objects, backbone.device),
        word_states=ragged.pooled(word_states, new_rows, "sum"),
        cosine=backbone.cosines(photos, texts),
        topic=topic.of_texts(photos, texts).mean(1),
        form_penalty=form.penalty,
        fluency=form.fluency,
    )


def _new_rows(
    verdicts: Sequence[Sequence[Verdict]], telling_parts: Sequence[Telling], states: ClaimStates
) -> list[list[int]]:
    """For each caption, its new words' rows of `states.words`."""
    word_rows = iter(states.word_rows)
    by_caption = []
    for caption_verdicts, part in zip(verdicts, telling_parts, strict=True):
        rows = []
        for verdict, is_new in zip(caption_verdicts, part.is_new, strict=True):
            rows += rows_of_new_words(verdict.claim, next(word_rows), is_new)
        by_caption.append(rows)
    return by_caption


def telling_part(caption: str, verdicts: Sequence[Verdict]) -> Telling:
    told_claims = []
    told_words = []
    is_new = []
    idle = repeated = trusted = 0.0
    for verdict, first_uses in zip(verdicts, new_words(verdicts), strict=True):
        if not adds_something(verdict, first_uses):
            idle += len(first_uses)
            is_new.append([False] * len(first_uses))
            continue
        text = verdict.claim.text
        claim_words = [caption[start:end].lower() for start, end in verdict.words]
        told_claims.append(text)
        told_words += [word for word, is_first in zip(claim_words, first_uses, strict=True) if is_first]
        is_new.append(first_uses)
        repeated += sum(word not in FUNCTION_WORDS for word in claim_words) - sum(first_uses)
        trusted += verdict.score * sum(first_uses)
    counts = WordCounts(
        words=len(words(caption)),
        idle_words=idle,
        new_words=len(told_words),
        repeated_words=repeated,
        trusted_words=trusted,
        doubted_words=sum(sum(verdict.doubts) for verdict in verdicts),
        false_claims=sum(1 - verdict.score for verdict in verdicts),
    )
    return Telling(normalise(" ".join(told_claims) or caption), told_words, is_new, counts)
