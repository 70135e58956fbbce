"""The grade, in two fitted linear steps: from the evidence to counts of facts, and from those to the grade."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqar_reward.reward.config import VQARConfig
from vqar_reward.reward.grade_evidence import GradeEvidence, WordCounts
from vqar_reward.runtime import to_device
from vqar_reward.scorers.estimates import FACTS, Estimates

COUNTED_TERMS = len(WordCounts._fields) + 3  # those of `fact_terms` that come before the words' states
GRADE_TERMS = "true_facts", "false_facts", "filler", "new_words", "false_claims", "cosine", "topic", "form_penalty"
ERRORS = "false_facts", "false_claims"  # what `false_claim_cost` multiplies


class Grade(nn.Module):
    """It starts blank. `fitting/fit_grade.py` fills it."""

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

    def forward(self, evidence: GradeEvidence, false_claim_cost: float = 1.0, with_form: bool = True) -> Tensor:
        """A row for each pair, with the fields of `Estimates` as its columns."""
        facts = self.facts(evidence)
        factors = dict.fromkeys(ERRORS, false_claim_cost) | {"form_penalty": float(with_form)}
        weights = self.weights * to_device([factors.get(name, 1.0) for name in GRADE_TERMS], self.weights.device)
        slope, intercept = self.line
        grades = slope * (grade_terms(evidence, facts) @ weights) + intercept
        if not self._config.counts_facts:
            facts = torch.full_like(facts, torch.nan)
        columns = {"grade": grades, **dict(zip(FACTS, facts.T, strict=True)), "fluency": evidence.fluency}
        return torch.column_stack([columns[name] for name in Estimates._fields])

    def facts(self, evidence: GradeEvidence) -> Tensor:
        return as_facts(F.linear(fact_terms(evidence), self.fact_weights), evidence)


def fact_terms(evidence: GradeEvidence) -> Tensor:
    """Each grows with the words, so that one linear fit suits a caption of any length, and no words make no facts."""
    matching_words = evidence.cosine * evidence.counted("new_words")
    by_backbone = evidence.supported_words, evidence.named_objects, matching_words
    return torch.column_stack([evidence.counts, *by_backbone, evidence.word_states])


def as_facts(counts: Tensor, evidence: GradeEvidence) -> Tensor:
    """From the three fitted counts to `FACTS`, in which filler is a share."""
    true_facts, false_facts, filler_words = counts.clamp(min=0).T
    filler = filler_words / evidence.counted("words").clamp(min=1)
    return torch.column_stack([true_facts, false_facts, filler.clamp(max=1)])


def grade_terms(evidence: GradeEvidence, facts: Tensor) -> Tensor:
    """Counts enter by their logarithms: one more fact, true or false, means more in a line than in a paragraph."""
    true_facts, false_facts, filler = facts.T
    terms = {
        "true_facts": true_facts.log1p(),
        "false_facts": false_facts.log1p(),
        "filler": filler,
        "new_words": evidence.counted("new_words").log1p(),
        "false_claims": evidence.counted("false_claims").log1p(),
        "cosine": evidence.cosine,
        "topic": evidence.topic,
        "form_penalty": evidence.form_penalty,
    }
    return torch.column_stack([terms[name] for name in GRADE_TERMS])
