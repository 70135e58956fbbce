"""The grade, in two fitted linear steps: from the evidence to counts of facts, and from those to the grade."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqar_reward.scorers.estimates import FACTS, Estimates
from vqar_reward.scorers.vqar.config import VQARConfig
from vqar_reward.scorers.vqar.evidence import GradeEvidence, WordCounts

COUNTED_TERMS = len(WordCounts._fields) + 3  # those of `fact_terms` that come before the words' states
GRADE_TERMS = "true_facts", "false_facts", "filler", "new_words", "false_claims", "cosine", "topic", "form_penalty"
ERRORS = "false_facts", "false_claims"  # what `false_claim_cost` multiplies


class Grade(nn.Module):
    """It starts blank, and its arithmetic is slight enough for the CPU."""

    fact_weights: Tensor  # to true facts, false facts and words of filler
    weights: Tensor  # for `GRADE_TERMS`, in logits that a reader prefers the caption
    line: Tensor  # the slope and the intercept from those logits to the scale of grades
    # How widely each term has varied in what the grade learned from. Narrower data must not loosen its weight.
    fact_spreads: Tensor
    spreads: Tensor

    def __init__(self, config: VQARConfig) -> None:
        super().__init__()
        self._config = config
        word_width = config.verifier_width // 2 if config.verifier else config.width
        self.register_buffer("fact_weights", torch.zeros(len(FACTS), COUNTED_TERMS + word_width))
        self.register_buffer("weights", torch.zeros(len(GRADE_TERMS)))
        self.register_buffer("line", torch.tensor([1.0, 0.0]))
        self.register_buffer("fact_spreads", torch.zeros(COUNTED_TERMS + word_width))
        self.register_buffer("spreads", torch.zeros(len(GRADE_TERMS)))

    def forward(self, evidence: GradeEvidence, false_claim_cost: float = 1.0) -> Estimates:
        facts = self.facts(evidence)
        costs = torch.tensor([false_claim_cost if name in ERRORS else 1.0 for name in GRADE_TERMS])
        slope, intercept = self.line.cpu()
        grades = slope * (grade_terms(evidence, facts) @ (costs * self.weights.cpu())) + intercept
        if not self._config.counts_facts:
            facts = torch.full_like(facts, torch.nan)
        return Estimates(grades.numpy(), *facts.T.numpy(), evidence.fluency.numpy())

    def facts(self, evidence: GradeEvidence) -> Tensor:
        return as_facts(F.linear(fact_terms(evidence), self.fact_weights.cpu()), evidence)


def fact_terms(evidence: GradeEvidence) -> Tensor:
    """Each grows with the words, so that one line fits a caption of any length, and no words make no facts."""
    matching_words = evidence.cosine * evidence.count("new_words")
    by_backbone = evidence.supported_words, evidence.named_objects, matching_words
    return torch.column_stack([evidence.counts, *by_backbone, evidence.word_states])


def as_facts(counts: Tensor, evidence: GradeEvidence) -> Tensor:
    """From the three fitted counts to `FACTS`, in which filler is a share."""
    true_facts, false_facts, filler_words = counts.clamp(min=0).T
    filler = filler_words / evidence.count("words").clamp(min=1)
    return torch.column_stack([true_facts, false_facts, filler.clamp(max=1)])


def grade_terms(evidence: GradeEvidence, facts: Tensor) -> Tensor:
    """Counts enter by their logarithms: one more fact, true or false, means more in a line than in a paragraph."""
    true_facts, false_facts, filler = facts.T
    terms = {
        "true_facts": true_facts.log1p(),
        "false_facts": false_facts.log1p(),
        "filler": filler,
        "new_words": evidence.count("new_words").log1p(),
        "false_claims": evidence.count("false_claims").log1p(),
        "cosine": evidence.cosine,
        "topic": evidence.topic,
        "form_penalty": evidence.form_penalty,
    }
    return torch.column_stack([terms[name] for name in GRADE_TERMS])
