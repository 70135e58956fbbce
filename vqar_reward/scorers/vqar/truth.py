"""The strict reward's part: whether a caption's claims are true, and how much that adds to its being on topic."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from vqar_reward.scorers.vqar.config import VQARConfig

# The heads' logit below which a caption is about something else, and that from which truth counts in full.
UNRELATED, RELATED = -5.25, -4.5
_CERTAIN = 100.0  # a logit


class Truth(nn.Module):
    def __init__(self, config: VQARConfig) -> None:
        super().__init__()
        self.probe = nn.Linear(config.verifier_width, 1)
        self.weight = nn.Parameter(torch.tensor(3.0))  # of a caption that is surely true, in logits
        self.centre = nn.Parameter(torch.tensor(1.0))
        self.sharpness = nn.Parameter(torch.tensor(0.5))

    def forward(self, topic: Tensor, truth: Tensor) -> Tensor:
        """What to add to `topic`. It levels off both ways, so safe words gain nothing and false ones rank by topic."""
        relevance = ((topic - UNRELATED) / (RELATED - UNRELATED)).clamp(0, 1)
        return relevance * self.weight * (self.sharpness * (truth - self.centre)).sigmoid()


def legibility(form_logits: Tensor) -> Tensor:
    """The share of its bonus that a text keeps. The verifier sees through a fault, and would otherwise repay it."""
    return (form_logits + 3).sigmoid()


def all_true(claim_logits: Tensor, counts: Sequence[int]) -> Tensor:
    """A soft minimum over each caption's claims. One more claim can only lower it, so padding hides nothing.

    A product of probabilities would let the small doubts about many true claims add up to a false one.
    """
    each = pad_sequence(list(claim_logits.split(list(counts))), batch_first=True, padding_value=_CERTAIN)
    return -(-2 * F.pad(each, (0, 1), value=_CERTAIN)).logsumexp(1) / 2
