"""Rewards to mix with VQAR's, in the form that TRL and `PPOTrainer` call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.scorers.capabilities import as_tagger
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.scorers.trl_reward import TRLReward
from vqar_reward.text.chat_output import completion_text
from vqar_reward.text.health import repeats_a_phrase
from vqar_reward.text.words import content_words, stem, words

_KEPT_LENGTH = 0.8  # of the starting model's words. It leaves room to end a paragraph a sentence early.


def brevity_reward(completions: Sequence[Any], trainer_state: Any, **_: Any) -> list[float]:
    """From -1 for an empty caption up to 0 for one that is nearly as long as the starting model's.

    The prompt should set a caption's length. Left free, a weak captioner finds that one safe line grades better than
    a paragraph with errors. The starting length is what `RewardMonitor` logged first, and without one nothing is lost.
    """
    logged_lengths = (entry["eval_words"] for entry in trainer_state.log_history if "eval_words" in entry)
    enough = _KEPT_LENGTH * next(logged_lengths, 0.0)
    lengths = [len(words(completion_text(completion))) for completion in completions]
    return [length / enough - 1 if length < enough else 0.0 for length in lengths]


def detail_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """log(1 + the distinct content words) of each caption.

    It pays for detail, true or not. A scorer with no grade needs that, since each claim is a risk to its score.
    """
    captions = map(completion_text, completions)
    return [math.log1p(len(set(content_words(caption)))) for caption in captions]


def repetition_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """-1 for each caption that repeats a phrase, and otherwise 0.

    Cosine and the score forgive a mild repeat. In greedy decoding, that is where a loop starts.
    """
    return [-float(repeats_a_phrase(completion_text(completion))) for completion in completions]


for _function in (brevity_reward, detail_reward, repetition_reward):
    vars(_function)["photo_needs"] = PhotoNeeds(side=0)  # They read no photo, so they need none at its full size.


def object_reward(reward: Scorer, token_limit: int | None = None) -> TRLReward:
    """A function that counts how many of the photo's object labels, as `reward` tags it, each caption names.

    A label counts once, in whatever form, and a sentence that `token_limit` cut earns nothing.
    """
    tag = as_tagger(reward).tag

    def counts(photos: list[Any], captions: list[str], *_: Any) -> np.ndarray:
        named_labels = []
        for caption, labels in zip(captions, tag(photos), strict=True):
            named_labels.append(len(set(map(stem, words(caption))) & set(map(stem, labels))))
        return np.array(named_labels, float)

    return TRLReward("object_reward", counts, token_limit, photo_needs=reward.photo_needs)
