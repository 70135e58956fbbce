"""The words that a reward can look for in a photo, chosen from its training captions."""

from collections import Counter
from collections.abc import Iterable

from vqar_reward.text.words import DETERMINERS, FUNCTION_WORDS, content_words, words


def build_vocabulary(captions: Iterable[str], size: int) -> tuple[list[str], int]:
    """The most frequent content words, nouns first, and how many of them are nouns.

    A noun is a word that often closes a phrase opened by a determiner: "dog" in "a brown dog on".
    """
    uses: Counter[str] = Counter()
    as_head: Counter[str] = Counter()
    for caption in captions:
        uses.update(content_words(caption))
        text = words(caption)
        for place, word in enumerate(text):
            after = text[place + 1] if place + 1 < len(text) else None
            closes = after is None or after.endswith("ing") or (after in FUNCTION_WORDS and after != "and")
            opener = next((before for before in reversed(text[:place]) if before in FUNCTION_WORDS), "the")
            if closes and (opener in DETERMINERS or opener == "of"):
                as_head[word] += 1
    frequent = sorted(uses, key=lambda word: (-uses[word], word))[:size]
    nouns = [word for word in frequent if as_head[word] >= 0.3 * uses[word] and _can_be_noun(word, uses)]
    return list(dict.fromkeys(nouns + frequent)), len(nouns)


def _can_be_noun(word: str, uses: Counter[str]) -> bool:
    """Verbs also close such phrases ("a dog runs on"), so leave out -ing forms and words that have a commoner one."""
    stem = word.removesuffix("s")
    participles = (stem + "ing", stem[:-1] + "ing", stem + stem[-1:] + "ing")
    inflected = len(word) > 4 and word.endswith(("ing", "ed"))
    return not inflected and uses[word] > max(uses[participle] for participle in participles)
