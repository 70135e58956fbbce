"""Rewards to mix with VQAR's, in the form that TRL and `PPOTrainer` call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vqar_reward.scorers.base import Scorer
from vqar_reward.scorers.trl_reward import TRLReward
from vqar_reward.text.chat import completion_text
from vqar_reward.text.health import repeats_a_phrase
from vqar_reward.text.verdicts import Account, Credit
from vqar_reward.text.words import content_words, stem, word_spans


def detail_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """log(1 + the distinct content words) of each caption.

    Raters accept a true caption however little it says, and each claim is a risk, so VQAR alone teaches brevity.
    """
    return [math.log1p(len(set(content_words(completion_text(completion))))) for completion in completions]


def repetition_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """-1 for each caption that repeats a phrase, and otherwise 0.

    VQAR forgives a mild repeat, as raters do. In greedy decoding, that is where a loop starts.
    """
    return [-float(repeats_a_phrase(completion_text(completion))) for completion in completions]


def object_reward(reward: Scorer, token_limit: int | None = None) -> TRLReward:
    """A function that counts how many of the photo's object labels, as `reward` tags it, each caption names.

    On the tally alone, a paragraph drifts toward words that cannot be wrong, such as "individuals" and "activities".
    `PPOTrainer` credits the very word, and a sentence that `token_limit` cut earns nothing.
    """
    tag = reward.ability("tag")

    def accounts(photos: list[Any], captions: list[str]) -> list[Account]:
        return list(map(_named_objects, captions, tag(photos)))

    def counts(photos: list[Any], captions: list[str]) -> np.ndarray:
        return np.array([account.total for account in accounts(photos, captions)])

    return TRLReward("object_reward", counts, accounts, token_limit)


def _named_objects(caption: str, labels: list[str]) -> Account:
    """Each label counts once, in whatever form, where it first comes."""
    unnamed, credits = set(map(stem, labels)), []
    for start, end in word_spans(caption):
        if (word := stem(caption[start:end].lower())) in unnamed:
            unnamed.remove(word)
            credits.append(Credit(start, end, 1.0))
    return Account(credits)
