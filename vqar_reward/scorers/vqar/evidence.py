"""What the grade reads of a caption. Most of it is counted from the words and from the verdicts on its claims."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from vqar_reward.text.sentences import all_sentences, is_heading
from vqar_reward.text.verdicts import Verdict, adds_something, new_words
from vqar_reward.text.words import FUNCTION_WORDS, normalise, words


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

    text: str  # normalised
    new_words: list[str]
    is_new: list[list[bool]]  # for each word of each claim
    counts: WordCounts


class GradeEvidence(NamedTuple):
    """On the CPU, with a row for each pair."""

    counts: Tensor  # the fields of `WordCounts`
    supported_words: Tensor  # the new words, each by how well the backbone finds it in the photo
    named_objects: Tensor  # of the photo's object labels
    word_states: Tensor  # summed over the new words: the verifier's states, or without one the backbone's embeddings
    cosine: Tensor  # of the telling text
    topic: Tensor  # the heads' logit for it
    form_penalty: Tensor  # summed over the sentences
    fluency: Tensor  # the probability that the worst sentence is well formed

    def count(self, name: str) -> Tensor:
        return self.counts[:, WordCounts._fields.index(name)]


def telling_part(caption: str, verdicts: Sequence[Verdict]) -> Telling:
    told_claims, told_words, is_new = [], [], []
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


def prose(caption: str) -> list[str]:
    """Its sentences for the form critic, which knows no Markdown."""
    sentences = [caption[start:end] for start, end in all_sentences(caption)]
    plain = [text.rpartition(":**")[2].replace("**", "") for text in sentences if not is_heading(text)]
    return list(map(normalise, plain)) or [""]
