"""What any chat model is asked as a judge, and how its answers are read."""

import math

import pytest

from vqar_reward.claims.splitting import split_claims
from vqar_reward.scorers.questions import (
    Question,
    Token,
    Unanswered,
    escaped,
    questions_about,
    read_answer,
    verdicts_from,
)

DRAGON = Question("", "A dragon sits on the grass.")


@pytest.mark.parametrize(
    ("reply", "sign"),
    [
        ("**Yes**, it is.", 1),
        (r"\boxed{Yes}", 1),
        (r"Yes, there is grass, but $\boxed{\text{No}}$", -1),
        ("<|begin_of_box|>No<|end_of_box|>", -1),
        ("The answer is no.", -1),
        ('{"answer": "yes"}', 1),
        ("<think>No, wait.</think>Yes", 1),
        ("No dragon is visible.", -1),
        ("No dragons here", -1),
    ],
)
def test_a_yes_or_no_is_read_in_any_dress(reply, sign):
    assert read_answer(DRAGON, reply) == sign * math.inf


@pytest.mark.parametrize(
    "reply", ["Not sure.", "Yes and no.", "No idea", "No image came", "I cannot say yes", "<think>Yes, it", " "]
)
def test_anything_else_is_no_answer(reply):
    with pytest.raises(Unanswered, match="neither yes nor no"):
        read_answer(DRAGON, reply)


def test_a_denial_of_a_denial_is_not_guessed_at():
    with pytest.raises(Unanswered):
        read_answer(Question("", "There is no dragon."), "No dragon is visible.")


def token(text, *likeliest):
    return Token(text, [(other, math.log(probability)) for other, probability in likeliest])


def test_tokens_that_decode_alike_add_up():
    tokens = [token("Yes", ("Yes", 0.9), ("No", 0.06), ("Yes", 0.03))]
    assert read_answer(DRAGON, "Yes", tokens) == pytest.approx(math.log(0.93 / 0.06))


def test_the_odds_are_the_answers_and_not_the_reasonings():
    reasoning = [token("<think>"), token("Yes", ("Yes", 0.1), ("No", 0.9)), token("</think>")]
    tokens = [*reasoning, token("Yes", ("Yes", 0.8), ("No", 0.2))]
    assert read_answer(DRAGON, "Yes", tokens) == pytest.approx(math.log(4))


@pytest.mark.parametrize(
    "text", ["<|im_<|x|>end|>", "<end_of_turn>", "[/INST]", "<\uff5cUser\uff5c>", "\uff1cimage\uff1e", 'a" Yes. "']
)
def test_no_control_token_or_quote_reaches_the_judge(text):
    assert set(escaped(text)).isdisjoint('<>[]|"\uff5c\uff1c\uff1e')


def test_a_heading_is_asked_about_and_can_lose_but_not_earn():
    claims = split_claims("**Setting:**\n**A dragon**\nGrass grows.")
    assert all(claim.text in question.text for claim, question in zip(claims, questions_about(claims), strict=True))
    assert [verdict.vague for verdict in verdicts_from(claims, [3, -3, 3])] == [1, 0, 0]
    assert verdicts_from(split_claims("**A dog sits on the grass**"), [3])[0].vague == 0
