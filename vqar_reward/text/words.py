"""One spelling for each caption, so that a score cannot depend on who typed or tokenised it."""

import re
import unicodedata
from functools import lru_cache

import regex
from icu4py.breakers import WordBreaker

from vqar_reward.errors import InputError
from vqar_reward.text.spacing import rejoined

MAX_CHARACTERS = 5_000  # It bounds the time and the memory that one caption can take.
_REMEMBERED_TEXTS = 4096  # Each part of a reward normalises the same batch.
_REMEMBERED_STEMS = 1 << 16  # A grade asks for each word's several times.

DETERMINERS = frozenset("a an the his her its their some several another each this that these those".split())
FUNCTION_WORDS = DETERMINERS | frozenset(
    """
    about above across after against along alongside also am among and are around as at atop away be been before
    behind being below beneath beside between both but by can could did do does down during for from front had has
    have he here him himself i if in inside into is it itself just like may near next no not of off on one onto or
    other others out over past s she so someone something t than them then there they through to together top toward
    towards under underneath up upon very was we were what when where which while who whom whose will with within
    without would you
    appears depicts features image photo photograph picture seen showing shown shows
    """.split()  # The last line speaks of the picture rather than of anything in it.
)

_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_BULLET = re.compile(r"^[ \t]*[-*+\u2022][ \t]+", re.MULTILINE)
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")  # Marks are the vowels of Hindi, and accents in NFD text.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")


def checked(caption: str) -> str:
    """The caption as it is, if it can be scored."""
    if not isinstance(caption, str):
        raise InputError(f"A caption must be a string, got {type(caption).__name__}.")
    if len(caption) > MAX_CHARACTERS:
        raise InputError(f"A caption has {len(caption):,} characters and the limit is {MAX_CHARACTERS:,}. Shorten it.")
    if broken := re.search(r"[\ud800-\udfff]", caption):
        raise InputError(
            f"A caption holds {broken[0]!a}, which is half of a character, such as a cut emoji. Remove it."
        )
    return caption


def visible(text: str) -> str:
    """Without zero-width spaces, byte-order marks, soft hyphens and direction marks. Joiners stay: they spell."""
    return _INVISIBLE.sub("", text)


def normalise(caption: str) -> str:
    """Lower-case, undo tokenisers' spacing around punctuation, and drop a final full stop.

    >>> normalise("A man 's  T - shirt , wet .")
    "a man's t-shirt, wet"
    """
    return _normalised(checked(caption))


@lru_cache(_REMEMBERED_TEXTS)
def _normalised(caption: str) -> str:
    text = _items_apart(unicodedata.normalize("NFKC", visible(caption)))
    text = " ".join(text.lower().replace("\u2019", "'").split())
    text = re.sub(r" ?' ?(s|t|re)\b", r"'\1", text)
    text = re.sub(r" ?- ?", "-", text)
    text = re.sub(r" ([.,;:!?])", r"\1", text)
    text = re.sub(r"([,;])(?=[^\W\d_])", r"\1 ", text)
    return re.sub(r"(?<!\.)\.$", "", text).strip()


def _items_apart(text: str) -> str:
    """A Markdown list with its items as sentences. On one line, its dashes would read as hyphens."""
    first, *items = _BULLET.split(text)
    if "\n" not in text.strip() or not items:
        return text
    parts = [part.strip() for part in (first, *items) if part.strip()]
    return " ".join(part if part[-1] in ".!?:;," else f"{part}." for part in parts)


def plain_style(caption: str) -> str:
    """For raters: what was written, without the case, the final stop and the spacing that would betray the captioner.

    The stop of an ellipsis, or of an abbreviation such as "U.S.", stays.
    """
    if caption.islower():  # as BLIP's are, whose tokenizer parts "man's" and "t-shirt"
        caption = rejoined(caption)
    return re.sub(r"(?<!\.)(?<!\.[a-z])[.\u3002]$", "", caption.strip().lower()).rstrip()


def is_right_to_left(text: str) -> bool:
    """By its first letter, unless that only begins a Latin name: most words run the other way, and none is English."""
    text_words = [word for word in words(text) if word[0].isalpha()]
    runs_leftward = [unicodedata.bidirectional(word[0]) in ("R", "AL") for word in text_words]
    if runs_leftward and runs_leftward[0]:
        return True
    return 2 * sum(runs_leftward) > len(text_words) and FUNCTION_WORDS.isdisjoint(text_words)


def words(caption: str) -> list[str]:
    """In lower case, with their accents composed."""
    text = unicodedata.normalize("NFC", caption).lower()
    return [text[start:end] for start, end in word_spans(text)]


def word_spans(text: str) -> list[tuple[int, int]]:
    """The runs of letters and digits. In a script with no spaces, ICU's dictionaries divide them further."""
    runs = [run.span() for run in _WORD.finditer(text)]
    return [word for run in runs for word in divided(text, *run)] if _UNSPACED.search(text) else runs


def divided(text: str, start: int, end: int) -> list[tuple[int, int]]:
    """A stretch with no space as its words, of which it has several only in a script such as Chinese or Thai."""
    if not _UNSPACED.search(text, start, end):
        return [(start, end)]
    spans = []
    for piece in WordBreaker(text[start:end], "und"):
        if _WORD.match(piece):
            spans.append((start, start + len(piece)))
        start += len(piece)
    return spans


def count_spaced_words(text: str) -> int:
    """As a reader counts them, to whom "t-shirt" is one."""
    return sum(len(divided(text, *run.span())) for run in re.finditer(r"\S+", text))


def content_words(caption: str) -> list[str]:
    """The words that say something about the photo."""
    return [word for word in words(caption) if word not in FUNCTION_WORDS]


@lru_cache(_REMEMBERED_STEMS)
def stem(word: str) -> str:
    """The same for "ride", "rides" and "riding". It is crude, and only has to tell a repeat from a new word."""
    without_ending = re.sub(r"(?<=\w{3})(ing|ed|es|s|e)$", "", unicodedata.normalize("NFC", word))
    return re.sub(r"(.)\1$", r"\1", without_ending)  # "running" has left "runn".
