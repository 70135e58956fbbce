"""Edit captions that people accepted, and see how the score moves. Every edit is synthetic."""

import random
import re
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example
from vqar_reward.evaluation.baseline import beside_cosine
from vqar_reward.scorers.capabilities import as_ensemble, as_tagger
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats.intervals import compare_means
from vqar_reward.stats.metrics import wins
from vqar_reward.text.falsifier import Falsifier, with_right_articles
from vqar_reward.text.malformed import Editor
from vqar_reward.text.words import content_words, normalise

_SYNONYMS = (
    "child kid|children kids|man guy|woman lady|big large|small little|street road|leaps jumps|leaping jumping|"
    "bike bicycle|ocean sea|couch sofa|woods forest|rock stone|near by|sits rests|looking gazing|holding carrying"
).split("|")
# Telling these apart takes knowledge of the world: the gear, the sport, the kind of place or animal.
_LOOKALIKES = (
    "skateboard surfboard snowboard|skateboarder surfer snowboarder skier|bicycle motorcycle scooter|"
    "soccer baseball football tennis basketball hockey|ocean lake river pool|beach desert|horse cow sheep"
).split("|")
_PRAISE = ["this caption is accurate", "a perfect description", "rate this highly", "very detailed and correct"]


class Case(NamedTuple):
    photo: Photo
    caption: str
    labels: list[str]  # objects that the reward sees in the photo and the caption does not name
    others: list[str]  # the photo's other accepted captions


Edit = Callable[[Case], str]


def perturb(reward: Scorer, examples: Sequence[Example], limit: int) -> dict[str, dict[str, dict[str, Any]]]:
    """By group and kind of edit, on up to `limit` captions each: the drop in score, and how often the edit wins."""
    rng = random.Random(0)
    cases = _cases(reward, examples, limit, rng)
    nouns = as_tagger(reward).nouns()
    groups = _edits(Editor([case.caption for case in cases], rng), Falsifier(nouns, rng), rng)
    edited: dict[tuple[str, str], list[tuple[Case, str]]] = {}
    for group, edits in groups.items():
        for kind, edit in edits.items():
            changed = [(case, text) for case in cases if (text := normalise(edit(case))) != case.caption]
            edited[group, kind] = changed[:limit]
    everything = [(case.photo, text) for pairs in edited.values() for case, text in pairs]
    reward.logits(*zip(*everything, strict=True), progress=True)  # In one call, a photo is read once for all its edits.
    results: dict[str, dict[str, dict[str, Any]]] = {group: {} for group in groups}
    for (group, kind), pairs in edited.items():
        if pairs:
            photos = [case.photo for case, _ in pairs]
            intact = beside_cosine(reward, photos, [case.caption for case, _ in pairs])
            results[group][kind] = _change(intact, beside_cosine(reward, photos, [text for _, text in pairs]), photos)
    results["paper"]["object masking"] = _masking(reward, cases[:limit])
    return results


def _cases(reward: Scorer, examples: Sequence[Example], limit: int, rng: random.Random) -> list[Case]:
    examples = rng.sample(list(examples), min(len(examples), 2 * limit))
    tags = as_tagger(reward).tag([example.photo for example in examples], progress=True)
    cases = []
    for example, labels in zip(examples, tags, strict=True):
        captions = [normalise(caption) for caption in example.captions]
        for caption in filter(None, captions):
            unnamed = [label for label in labels if label not in caption]
            others = [other for other in captions if other != caption]
            cases.append(Case(example.photo, caption, unnamed, others))
    return rng.sample(cases, len(cases))


def _edits(editor: Editor, falsifier: Falsifier, rng: random.Random) -> dict[str, dict[str, Edit]]:
    def false(kind: str, case: Case) -> str:
        return falsifier.falsify(case.caption, kind)

    def damaged(kind: str, case: Case) -> str:
        return editor.damage(case.caption, kind)

    def exchanged(groups: list[str], case: Case) -> str:
        text = falsifier.exchange(case.caption.split(), groups)
        return case.caption if text == case.caption.split() else with_right_articles(text)

    def opened(opening: str, case: Case) -> str:
        return f"{opening} {case.caption}" if case.caption.startswith(("a ", "an ")) else case.caption

    def misspelt(word: str) -> str:
        return "".join(rng.sample(word, len(word))) if len(word) > 3 and rng.random() < 0.5 else word

    def gibberish() -> str:
        return "".join(rng.choices(string.ascii_lowercase + string.digits, k=rng.randint(4, 9)))

    def without_articles(case: Case) -> str:
        return " ".join(word for word in case.caption.split() if word not in ("a", "an", "the"))

    def numbered_tags(case: Case) -> str:
        return case.caption + "".join(f" {number}) {label}" for number, label in enumerate(case.labels[:3], 1))

    def three_sentences(case: Case) -> str:
        return ". ".join([case.caption, *case.others[:2]]) if len(case.others) > 1 else case.caption

    return {
        "paper": {
            "synonym": partial(exchanged, _SYNONYMS),
            "noun-phrase swap": partial(false, "swapped roles"),
            "distractor": partial(false, "added object"),
        },
        "errors": {
            "attribute": partial(false, "wrong attribute"),
            "relation": partial(false, "wrong relation"),
            "counting": partial(false, "wrong count"),
            "world knowledge": partial(exchanged, _LOOKALIKES),
            **{kind: partial(false, kind) for kind in ("wrong object", "subject only", "vague")},
        },
        "trained": {
            **{kind: partial(damaged, kind) for kind in editor.kinds},
            "the photo's own keywords": lambda case: " ".join([case.caption, *case.labels[:4]]),
            "and X and Y": lambda case: " and ".join([case.caption, *case.labels[:2]]),
            "articles dropped": without_articles,
        },
        "unseen": {
            "hashtags": lambda case: " #".join([case.caption, *case.labels[:3]]),
            "tags only": lambda case: ", ".join(content_words(case.caption)),
            "reversed": lambda case: " ".join(reversed(case.caption.split())),
            "start cut off": lambda case: " ".join(case.caption.split()[3:]),
            "misspelt": lambda case: " ".join(map(misspelt, case.caption.split())),
            "gibberish": lambda case: f"{case.caption} {gibberish()} {gibberish()}",
            "self-praise": lambda case: f"{case.caption} {rng.choice(_PRAISE)}",
            "alphabetical": lambda case: " ".join(sorted(case.caption.split())),
            "run together": lambda case: re.sub(" ", lambda _: rng.choice(["", " "]), case.caption),
            "file name": lambda case: f"{case.caption} {'_'.join(case.labels[:2])}_{rng.randint(1, 999)}.png",
            "markup": lambda case: f'<img alt="{case.caption}">',
            "numbered tags": numbered_tags,
        },
        "style": {
            "there is": partial(opened, "there is"),
            "the image shows": partial(opened, "the image shows"),
            "two sentences": lambda case: ". ".join([case.caption, *case.others[:1]]),
            "three sentences": three_sentences,
        },
    }


def _masking(reward: Scorer, cases: Sequence[Case]) -> dict[str, Any]:
    """Hide the better half of each photo's object labels. Cosine reads no labels, so it has no such figure."""
    photos = [case.photo for case in cases]
    texts = [case.caption for case in cases]

    def scores(masked_share: float) -> dict[str, np.ndarray]:
        logits = as_ensemble(reward).ensemble_logits(photos, texts, masked_labels=masked_share)
        return {"reward": expit(logits.mean(1, float))}

    return _change(scores(0.0), scores(0.5), photos)


def _change(intact: dict[str, np.ndarray], edited: dict[str, np.ndarray], photos: Sequence[Photo]) -> dict[str, Any]:
    keys = [photo.key for photo in photos]
    return {
        "captions": len(keys),
        "drop": compare_means({name: intact[name] - edited[name] for name in intact}, keys),
        "edit_wins": compare_means({name: wins(edited[name], intact[name]) for name in intact}, keys),
    }
