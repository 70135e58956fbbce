"""Rewards to mix with VQAR's, in the form that TRL and `PPOTrainer` call."""

import math
from collections.abc import Sequence
from typing import Any

from vqar_reward.text.chat import completion_text
from vqar_reward.text.health import repeats_a_phrase
from vqar_reward.text.words import content_words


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
