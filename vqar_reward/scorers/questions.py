"""What a chat model is asked about a claim and how its answer is read, wherever that model runs."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from vqar_reward.claims.pruning import refers_back
from vqar_reward.claims.splitting import Claim
from vqar_reward.claims.verdicts import Verdict
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError
from vqar_reward.text.chat_output import answer
from vqar_reward.text.sentences import is_heading
from vqar_reward.text.words import content_words, stem

# Raise it whenever a kept answer could differ from a new one: with the questions, their reading, or how photos decode.
VERSION = 2
CERTAIN = 7.0  # the largest logit that a verdict has
ANSWERS = "yes", "no"

_QUESTION = 'Is everything in this statement true of the image? "{}" Answer yes or no.'
_ABOUT_A_HEADING = (
    'Is everything that this line says about the image true? "{}" '
    "A mere heading, which says nothing about it, counts as true. Answer yes or no."
)
# Every chat template writes its control tokens with some of the brackets, in their plain or their wide form.
_ESCAPES = str.maketrans(
    {'"': "'"}
    | dict.fromkeys("<\uff1c\ufe64\u25c1", "\u2039")  # It looks alike, so "< 5 km" keeps its meaning.
    | dict.fromkeys(">\uff1e\ufe65\u25b7", "\u203a")
    | dict.fromkeys("[\uff3b", "(")
    | dict.fromkeys("]\uff3d", ")")
    | dict.fromkeys("|\uff5c", " ")
)
# What may stand before the yes or the no: punctuation, "The final answer is", or LaTeX's "\text{".
_LEAD = r"\W*(?:(?:the |final )*answer(?: is)?\W+)?(?:text\w*\{)?"
# The word must stand as an answer. "No dragon" and "yes/no" do not match.
_YES_OR_NO = re.compile(rf"{_LEAD}(yes|no)(?:\s*$|\s*[^\w\s/]|\s+(?:it|this|the|there|everything)\b|\s*\n)", re.I)
_NO_SUCH_THING = re.compile(r"\W*no (?:such )?(\w+)", re.I)
_NEGATION = re.compile(r"\b(?:no|not|none|nobody|nothing|never|neither|without|empty)\b|n['\u2019]t\b", re.I)


class Unanswered(InputError):
    """The judge refused one claim, or said neither yes nor no."""


class Question(NamedTuple):
    text: str
    statement: str  # the claim, as the text quotes it


class Token(NamedTuple):
    text: str
    likeliest: Sequence[tuple[str, float]]  # what could stand in its place, with log-probabilities


def questions_about(claims: Sequence[Claim]) -> list[Question]:
    """For one caption's claims. One that starts with a pronoun comes with the sentence that it refers to."""
    questions = []
    subject = ""
    for claim in claims:
        statement = escaped(claim.text)
        text = (_ABOUT_A_HEADING if is_heading(claim.text) else _QUESTION).format(statement)
        if subject and refers_back(statement):
            text = f'After "{subject}" comes a further statement. {text}'
        else:
            subject = statement
        questions.append(Question(text, statement))
    return questions


def escaped(text: str) -> str:
    """It can neither close the question's quotes nor spell a control token."""
    return " ".join(text.translate(_ESCAPES).split())


def read_answer(question: Question, reply: str, tokens: Sequence[Token] = ()) -> float:
    """The log-odds of yes against no. They are infinite where the reply's `tokens` do not give them."""
    word = _yes_or_no(reply)
    if word is None and _denies(question.statement, reply):
        word = "no"
    if word is None:
        raise Unanswered(f"About {question.statement[:60]!r} the judge said {reply[:80]!r}, neither yes nor no.")
    text_before = ""
    for token in tokens:
        # A yes or a no within the reasoning is not the answer.
        if _bare(token.text) == word and _yes_or_no(text_before + word):
            odds = log_odds(token.likeliest) if len(token.likeliest) > 1 else math.nan
            if not math.isnan(odds):
                return odds
            break
        text_before += token.text
    return math.inf if word == "yes" else -math.inf


def verdicts_from(claims: Sequence[Claim], logits: Sequence[float]) -> list[Verdict]:
    """For one caption's claims. A heading over other claims is charged if it is false, and otherwise earns nothing."""
    has_body = not all(is_heading(claim.text) for claim in claims)
    verdicts = []
    for claim, logit in zip(claims, logits, strict=True):
        is_vague = has_body and is_heading(claim.text) and logit >= 0
        verdicts.append(Verdict(claim, float(np.clip(logit, -CERTAIN, CERTAIN)), vague=float(is_vague)))
    return verdicts


def plain_picture(colour: str) -> tuple[Photo, Question]:
    """With a question to which the answer is yes."""
    return Photo(Image.new("RGB", (224, 224), colour)), _question(f"The image is {colour}.")


def probe(ask: Callable[[Photo, Question], float]) -> list[float]:
    """Raise unless the judge knows two pictures' colours and can also say no. It returns the logits for the colours."""
    logits = []
    for colour in ("red", "blue"):
        photo, question = plain_picture(colour)
        logits.append(ask(photo, question))
        if logits[-1] <= 0:
            raise InputError(
                f"The judge denies that a plain {colour} picture is {colour}, so it does not see pictures. "
                "Use a vision-language model, on a server that passes images on."
            )
    with suppress(Unanswered):  # A filter may refuse any sentence.
        if ask(photo, _question("A cat rides a dragon.")) >= 0:
            raise InputError(
                "The judge finds a cat and a dragon in a plain blue picture, so its yes means nothing. "
                "Use a stronger vision-language model, on a server that passes images on."
            )
    return logits


def _question(statement: str) -> Question:
    return Question(_QUESTION.format(statement), statement)


def _yes_or_no(reply: str) -> str | None:
    match = _YES_OR_NO.match(answer(reply).rpartition("\\boxed")[2])
    return match[1].lower() if match else None


def _denies(statement: str, reply: str) -> bool:
    """As "No dragon is visible" does, unless the statement names no dragon, or itself says that there is none."""
    absent = _NO_SUCH_THING.match(answer(reply))
    if not absent or _NEGATION.search(statement):
        return False
    return stem(absent[1].lower()) in map(stem, content_words(statement))


def log_odds(likeliest: Sequence[tuple[str, float]]) -> float:
    """Several tokens may spell one word, even alike. A word that is not listed is as likely as the last that is."""
    least = min(log_probability for _, log_probability in likeliest)

    def of_word(word: str) -> float:
        spellings = [log_probability for text, log_probability in likeliest if _bare(text) == word]
        return float(np.logaddexp.reduce(spellings or [least]))

    return of_word("yes") - of_word("no")


def _bare(token: str) -> str:
    return re.sub(r"[^A-Za-z]", "", token).lower()
