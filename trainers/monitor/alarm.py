"""Has the policy degenerated? Each rule compares the probe photos' captions with those of the starting model."""

from collections.abc import Mapping
from typing import NamedTuple

MIN_PHOTOS = 16  # With fewer, one or two captions would trip a rule.


class Rule(NamedTuple):
    figure: str
    limit: float  # The rule trips past this change: above it if positive, below it if negative.
    relative: bool  # whether the change is a share of the starting value
    message: str
    least: float = 0.0  # A smaller change than this never trips it.


RULES = (
    Rule("eval_repetition", 0.2, False, "Captions that repeat a phrase rose from {:.0%} to {:.0%}."),
    Rule("eval_cut_off", 0.2, False, "Captions that stop mid-phrase rose from {:.0%} to {:.0%}."),
    Rule("eval_words", 0.3, True, "Captions grew from {:.1f} words to {:.1f}."),
    Rule("eval_words", -0.3, True, "Captions shrank from {:.1f} words to {:.1f}."),
    Rule("eval_diversity", -0.3, True, "Captions grew alike: distinct word pairs fell from {:.0%} to {:.0%}."),
    Rule("eval_drift", 0.5, True, "Captions drifted from those that the reward learned on: {:.1f} to {:.1f}."),
    Rule("eval_cider", -0.25, True, "CIDEr fell from {:.2f} to {:.2f}."),
    Rule("eval_specificity", -0.1, True, "Captions grew less specific: from {:.3f} to {:.3f}."),
    Rule("eval_judge", -0.15, True, "The cosine of a SigLIP that is not trained on fell from {:.3f} to {:.3f}."),
    Rule("eval_false_claims", 0.3, True, "False claims in a caption rose from {:.2f} to {:.2f}.", least=0.1),
    Rule("eval_true_claims", -0.25, True, "True claims in a caption fell from {:.2f} to {:.2f}.", least=0.1),
    Rule("eval_true_facts", -0.25, True, "True facts in a caption fell from {:.1f} to {:.1f}."),
    Rule("eval_false_facts", 0.3, True, "False facts in a caption rose from {:.2f} to {:.2f}.", least=0.1),
    Rule("eval_filler", 0.1, False, "Filler rose from {:.0%} of the words to {:.0%}."),
    Rule("eval_chair_s", 0.15, False, "Captions that name an absent object rose from {:.0%} to {:.0%}."),
    Rule("eval_object_recall", -0.2, True, "The share of objects that are named fell from {:.0%} to {:.0%}."),
)
# Where claims are counted, these tell of a new style, which is often the aim.
_OF_STYLE = "eval_words", "eval_cider", "eval_drift"
# Where facts are counted, these would only tell how the sentences are cut.
_OF_CLAIMS = "eval_true_claims", "eval_false_claims"
ADVICE = "The reward may be being gamed. Read samples.jsonl, then raise --beta or lower --learning_rate."


def alarms(start: Mapping[str, float], now: Mapping[str, float]) -> list[str]:
    """A sentence for each rule that has tripped."""
    messages = []
    for rule in RULES:
        if "eval_true_claims" in now and rule.figure in _OF_STYLE:
            continue
        if "eval_true_facts" in now and rule.figure in _OF_CLAIMS:
            continue
        if rule.figure in start and rule.figure in now and _trips(rule, start[rule.figure], now[rule.figure]):
            messages.append(rule.message.format(start[rule.figure], now[rule.figure]))
    return messages


def _trips(rule: Rule, start: float, now: float) -> bool:
    change = now - start
    limit = rule.limit * abs(start) if rule.relative else rule.limit
    is_past_limit = change > limit if rule.limit > 0 else change < limit
    return abs(change) >= rule.least and is_past_limit
