"""A true caption with one detail changed to a likely but wrong one. Every edit is synthetic.

`Falsifier` puts in any common noun. These stay close to the truth, as a captioner's mistakes do.
"""

import random
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise

from vqar_reward.text.falsifier import with_right_articles
from vqar_reward.text.words import content_words

# Groups lie between bars. A phrase is exchanged for another of its group; an underscore is a space.
_PEOPLE = "man woman|men women|boy girl|boys girls|child old_man|children adults|baby teenager"
_ANIMALS = "dog cat horse goat sheep cow|dogs cats horses goats sheep cows|bird squirrel rabbit duck"
_THINGS = (
    "ball frisbee stick bone shoe bottle|bike motorcycle scooter horse|bicycle motorcycle scooter|"
    "skateboard scooter bicycle|surfboard kayak jet_ski|snowboard sled|car bus truck train|boat raft|"
    "hat helmet crown|sunglasses mask|jacket dress vest|shirt dress coat|shorts skirt jeans|collar sweater|"
    "guitar violin trumpet drum|camera phone book umbrella|backpack suitcase|bench chair bed staircase|"
    "swing slide trampoline|fence log car|tree pole|soccer baseball tennis basketball hockey"
)
_PLACES = "grass snow sand mud|beach street rooftop|pool ocean fountain|field forest parking_lot|mountain building"
_COLOURS = "red blue green yellow black white brown pink purple orange"
_QUALITIES = "small huge|large tiny|young elderly|wooden metal|snowy grassy sandy|wet dry|blond bald"
_NUMBERS = "two three four five"
_POSITIONS = (
    "in_front_of behind|on_top_of under|over under|above below|inside outside|up down|into out_of|"
    "towards away_from|toward away_from|next_to on_top_of|beside behind|near far_from|onto off"
)
_ACTIONS = (
    "sitting standing lying|sits stands lies|sit stand|running sitting sleeping|runs sits sleeps|run sit|"
    "walking sitting crawling|walks sits crawls|jumping lying|jumps crawls|riding pushing carrying|"
    "rides pushes carries|holding throwing|holds throws|smiling crying|smiles cries|playing sleeping|"
    "play sleep|plays sleeps|climbing painting|swimming fishing|catching dropping|eating cooking"
)
_EXTRAS = (
    "next to a dog|beside a red car|holding an umbrella|under a rainbow|while a cat watches|near a bicycle|"
    "with a kite overhead|in front of a church|beside a horse|next to a police officer|near a campfire|"
    "in heavy rain|with a blue bucket|beside a wooden bench|as a bird flies past|with balloons"
).split("|")
_ROLE_WORDS = re.split(r"[ |]", f"{_PEOPLE}|{_ANIMALS}|{_THINGS}|person|kid|people|rock|wall|table")
_ROLE = re.compile(rf"\b({'|'.join(_ROLE_WORDS)})\b")
# Between two nouns, these make a swap harmless or absurd.
_NO_ROLES = re.compile(r"^\s*$|\b(and|next to|beside|near|with|in|wears?|wearing)\b")


def _exchanged(groups: str, caption: str, used_words: Collection[str]) -> Iterator[str]:
    for group in groups.split("|"):
        phrases = [phrase.replace("_", " ") for phrase in group.split()]
        for match in re.finditer(rf"(?<![\w-])({'|'.join(phrases)})(?![\w'-])", caption):
            for other in phrases:
                if other != match[0] and not set(content_words(other)).intersection(used_words):
                    yield caption[: match.start()] + other + caption[match.end() :]


def _swapped(pattern: re.Pattern, caption: str, can_swap_across: Callable[[str], bool]) -> Iterator[str]:
    for first, second in pairwise(pattern.finditer(caption)):
        between = caption[first.end() : second.start()]
        if first[0] != second[0] and can_swap_across(between):
            yield caption[: first.start()] + second[0] + between + first[0] + caption[second.end() :]


def _swapped_roles(caption: str, _: Collection[str]) -> Iterator[str]:
    return _swapped(_ROLE, caption, lambda between: not _NO_ROLES.search(between))


def _swapped_colours(caption: str, _: Collection[str]) -> Iterator[str]:
    colour = re.compile(rf"\b({_COLOURS.replace(' ', '|')})\b")
    return _swapped(colour, caption, lambda between: bool(content_words(between)))


def _added(caption: str, used_words: Collection[str]) -> Iterator[str]:
    return (f"{caption} {extra}" for extra in _EXTRAS if content_words(extra)[-1] not in used_words)


KINDS: dict[str, Callable[[str, Collection[str]], Iterator[str]]] = {
    "object": partial(_exchanged, f"{_PEOPLE}|{_ANIMALS}|{_THINGS}|{_PLACES}"),
    "added object": _added,
    "attribute": partial(_exchanged, f"{_COLOURS}|{_QUALITIES}"),
    "count": partial(_exchanged, _NUMBERS),
    "action": partial(_exchanged, _ACTIONS),
    "relation": partial(_exchanged, _POSITIONS),
    "swapped roles": _swapped_roles,
    "swapped attributes": _swapped_colours,
}


def false_details(captions: Sequence[str], edited: int, rng: random.Random) -> dict[str, tuple[str, str]]:
    """For each kind that applies, one of the first `edited` of a photo's normalised `captions`, and its false twin.

    No word is put in that any of the captions holds, since it may well be true.
    """
    used_words = {word for caption in captions for word in content_words(caption)}
    sources = captions[:edited]
    twins = {}
    for kind, edit in KINDS.items():
        candidates = [(source, variant) for source in sources for variant in edit(source, used_words)]
        if candidates:
            true, false = rng.choice(candidates)
            twins[kind] = true, with_right_articles(false.split())
    return twins
