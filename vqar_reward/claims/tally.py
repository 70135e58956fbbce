"""The tally, by which a verifier with no fitted grade chooses among captions."""

from collections.abc import Sequence
from typing import NamedTuple

from vqar_reward.claims.verdicts import Verdict, adds_something, new_words


class Prices(NamedTuple):
    """A claim's stake grows with its new words, since a one-line caption is a single claim."""

    false_claim: float = 1.0  # what it loses if it is false, for each unit that it earns if it is true
    stake: float = 0.5  # of any claim
    word: float = 0.1  # added for each new word, so that a claim of five is worth one
    most_words: float = 12  # that count in one claim
    fee: float = 0.05  # for every claim, so that one which earns nothing is better left out


def tally(verdicts: Sequence[Verdict], prices: Prices) -> float:
    """About one caption's true claims minus its false ones."""
    total = 0.0
    for verdict, is_new_word in zip(verdicts, new_words(verdicts), strict=True):
        stake = prices.stake + prices.word * min(sum(is_new_word), prices.most_words)
        expected = stake * (verdict.score - prices.false_claim * (1 - verdict.score))
        if adds_something(verdict, is_new_word):
            total += expected
        elif verdict.vague < 0.5:  # A repeat is never paid, but a falsehood that looks like one must not go free.
            total += min(0.0, expected)
    return total - prices.fee * len(verdicts)
