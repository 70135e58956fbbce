"""Splitting a caption into claims, and putting some of them together again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqar_reward.text.claims import LONGEST_CLAIM, keep_claims, split_claims
from vqar_reward.text.words import looks_foreign

PIECES = st.sampled_from([*"a the dog runs Mr. 3.5 and but while there , . ; ! 狗 。".split(), "\n- ", "x" * 90])


@pytest.mark.parametrize(
    ("caption", "claims"),
    [
        ("A dog runs. It is brown!", ["A dog runs.", "It is brown!"]),
        ("Mr. Lee holds a 3.5 kg fish.", ["Mr. Lee holds a 3.5 kg fish."]),
        ("A man reads a book while a dog sleeps nearby.", ["A man reads a book", "a dog sleeps nearby."]),
        ("A black and white dog runs and jumps.", ["A black and white dog runs and jumps."]),
        ("一只狗在跑。一只猫在睡觉。", ["一只狗在跑。", "一只猫在睡觉。"]),
        (" ... 12 ", []),
    ],
)
def test_claims_are_sentences_and_clauses(caption, claims):
    assert [claim.text for claim in split_claims(caption)] == claims


@pytest.mark.parametrize(
    ("kept", "expected"),
    [
        ("101", "A man reads a book.  It is sunny!"),
        ("011", "a dog sleeps on a rug.  It is sunny!"),
        ("110", "A man reads a book, and a dog sleeps on a rug."),
        ("000", ""),
    ],
)
def test_what_is_kept_stays_word_for_word(kept, expected):
    caption = "A man reads a book, and a dog sleeps on a rug.  It is sunny!"
    assert keep_claims(caption, split_claims(caption), [flag == "1" for flag in kept]) == expected


@given(st.lists(PIECES, max_size=60).map(" ".join))
def test_claims_are_short_ordered_stretches_of_the_caption(caption):
    claims = split_claims(caption)
    edges = [edge for claim in claims for edge in (claim.start, claim.end)]
    assert edges == sorted(edges) and all(caption[claim.start : claim.end] == claim.text for claim in claims)
    assert all(len("".join(claim.text.split())) <= LONGEST_CLAIM for claim in claims)


@pytest.mark.parametrize(
    ("caption", "foreign"), [("Drei Hunde stehen in der Wiese", True), ("犬が走る", True), ("dog with the a", False)]
)
def test_text_in_another_language_is_noticed(caption, foreign):
    assert looks_foreign(caption, ["dog"]) == foreign
