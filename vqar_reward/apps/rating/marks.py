"""From the words that raters mark as false to labelled claims."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from vqar_reward.claims.splitting import Claim, split_claims
from vqar_reward.data.labelled_claims import Labelled, is_marked
from vqar_reward.text.sentences import Span
from vqar_reward.text.words import normalise

_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character can be marked
_WORD = re.compile(rf"[{_UNSPACED}]|(?=[^\W_])[^\s{_UNSPACED}]*[^\s{_UNSPACED}.,;:!?*\u3001\u3002\uff0c]")


def markable_words(caption: str) -> list[Span]:
    """The words of its claims. One keeps its hyphens, apostrophes and accents."""
    return [word for claim in split_claims(caption) for word in _words_of(claim)]


def as_vote(marks: Sequence[Span]) -> str:
    """Places in the caption, so that a vote keeps its meaning if words or claims are ever split another way."""
    return json.dumps(list(marks))


def marks_in(vote: str) -> list[Span]:
    return [(start, end) for start, end in json.loads(vote)]


def label_claims(caption: str, raters: Sequence[Sequence[Span]]) -> Iterator[Labelled]:
    """A claim is false if most raters marked some word of it, and unsure if half did. A true copy is a repeat."""
    said = set()
    for claim in split_claims(caption):
        lead = 2 * sum(is_marked((claim.start, claim.end), marks) for marks in raters) - len(raters)
        if lead > 0:
            yield Labelled(claim, "false", _phrases(claim, raters))
        else:
            yield Labelled(claim, "unsure" if lead == 0 else "repeat" if normalise(claim.text) in said else "true")
        said.add(normalise(claim.text))


def _phrases(claim: Claim, raters: Sequence[Sequence[Span]]) -> tuple[Span, ...]:
    """Every run of words that were marked over half as often as the most marked one."""
    words = _words_of(claim)
    counts = Counter(word for word in words for marks in raters if is_marked(word, marks))
    most = max(counts.values(), default=0)
    runs = [list(run) for is_false, run in groupby(words, lambda word: 2 * counts[word] > most) if is_false]
    return tuple((run[0][0], run[-1][1]) for run in runs)


def _words_of(claim: Claim) -> list[Span]:
    return [(claim.start + word.start(), claim.start + word.end()) for word in _WORD.finditer(claim.text)]
