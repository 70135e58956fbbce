"""From the words that raters mark as false to labelled claims."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from vqar_reward.claims.splitting import Claim, split_claims
from vqar_reward.data.labelled_claims import Labelled, is_marked
from vqar_reward.text.sentences import Span
from vqar_reward.text.words import divided, normalise

# A word runs from a letter or digit to the next space, less its closing punctuation.
_WORD = re.compile(r"(?=[^\W_])\S*[^\s.,;:!?*\u3001\u3002\uff0c]")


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
    earlier_texts: set[str] = set()
    for claim in split_claims(caption):
        text = normalise(claim.text)
        marked_by = sum(is_marked((claim.start, claim.end), marks) for marks in raters)
        unmarked_by = len(raters) - marked_by
        if marked_by > unmarked_by:
            yield Labelled(claim, "false", _phrases(claim, raters))
        elif marked_by == unmarked_by:
            yield Labelled(claim, "unsure")
        else:
            yield Labelled(claim, "repeat" if text in earlier_texts else "true")
        earlier_texts.add(text)


def _phrases(claim: Claim, raters: Sequence[Sequence[Span]]) -> tuple[Span, ...]:
    """Every run of words that were marked over half as often as the most marked one."""
    words = _words_of(claim)
    counts = Counter(word for word in words for marks in raters if is_marked(word, marks))
    most = max(counts.values(), default=0)
    phrases = []
    for is_false, group in groupby(words, lambda word: 2 * counts[word] > most):
        if is_false:
            run = list(group)
            start, _ = run[0]
            _, end = run[-1]
            phrases.append((start, end))
    return tuple(phrases)


def _words_of(claim: Claim) -> list[Span]:
    spans = [span for run in _WORD.finditer(claim.text) for span in divided(claim.text, *run.span())]
    return [(claim.start + start, claim.start + end) for start, end in spans]
