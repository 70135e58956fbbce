"""Put back the spacing that a WordPiece tokenizer, such as BLIP's, loses around punctuation."""

import re

_JOINS = (
    (r"(?<=\w) ?' ?(s|t|m|d|re|ve|ll|clock)\b(?! - )", r"'\1"),  # a man's lap
    (r"(?<=\w) ([-/]) (?=\w)", r"\1"),  # double-decker
    (r"(?<=\d) ?([.:]) (?=\d)", r"\1"),  # 3:30
    (r"(?<=\d) ?, (?=\d{3}\b)", ","),  # 1,000
    (r"""(?<!\w)(["']) ?(\w[^"]*?) ?\1(?!\w)""", r"\1\2\1"),  # "stop"
    (r"(?<=s) '(?= |$)", "'"),  # the boys' toys
    (r" ([.,;:!?%)])", r"\1"),
    (r"([($#]) ", r"\1"),
)


def rejoined(text: str) -> str:
    """
    >>> rejoined("a man ' s double - decker bus at 3 : 30")
    "a man's double-decker bus at 3:30"
    """
    for pattern, replacement in _JOINS:
        text = re.sub(pattern, replacement, text)
    return text
