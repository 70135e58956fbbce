"""Everything that a reward is trained on, read and checked before any model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import pandas as pd

from vqar_reward.data.choices import load_choices
from vqar_reward.data.labelled_claims import LabelledCaption
from vqar_reward.data.photo_sets import Example, load_photo_set
from vqar_reward.data.ratings import accepted_captions, load_ratings, photo_keys, require_both_classes
from vqar_reward.data.sources import SourceLike
from vqar_reward.data.splits import SPLITS
from vqar_reward.data.statements import Statements, load_statements
from vqar_reward.errors import InputError
from vqar_reward.fitting.choice_splits import require_winners, split_by_content
from vqar_reward.text.words import normalise

MIN_PHOTOS = 20  # Fewer are too few to split into train, dev and test.


@dataclass
class Corpus:
    """Outside the ratings, the claims and the choices, captions are normalised."""

    train: pd.DataFrame
    dev: pd.DataFrame
    test: pd.DataFrame
    captioned: list[Example] = field(default_factory=list)  # for contrastive pretraining
    texts: list[str] = field(default_factory=list)  # sound captions, for the vocabulary and the form critic
    exploits: list[Example] = field(default_factory=list)  # written by a captioner that gamed a reward
    statements: list[Statements] = field(default_factory=list)  # true and false, for a verifier
    claims: list[LabelledCaption] = field(default_factory=list)  # as written, for a verifier
    choices: pd.DataFrame | None = None  # between two captions, as written, with each photo's split

    @property
    def accepted(self) -> list[Example]:
        return accepted_captions(self.train)


def load_corpus(
    ratings: SourceLike,
    images: str | Path | None = None,
    captioned_photos: str | Path | None = None,
    extra_captions: Sequence[str | Path] = (),
    exploits: str | Path | None = None,
    pretraining_photos: int = 1000,
    *,
    statements: str | Path | None = None,
    statement_images: str | Path | None = None,
    claims: Sequence[LabelledCaption] = (),
    choices: SourceLike | None = None,
) -> Corpus:
    """Split `ratings` by photo into train (60%), dev (15%) and test (25%), and read the optional sources.

    Args:
        captioned_photos: Photos with sound captions. The first `pretraining_photos` are encoded; all text is used.
        extra_captions: More sound captions. Their photos are not opened, and need not exist.
        exploits: Captions from a captioner that gamed a reward, for photos that also have a sound caption.
        statements: A table of sentences labelled true or false, whose photos lie in `statement_images`.
        claims: What `load_claims` read, for a strict reward's verifier.
        choices: The votes of `rate --task pairs`, or a table like them. The heads learn from them too.
    """
    table = load_ratings(ratings, images)
    require_both_classes(table, str(ratings))
    keys = photo_keys(table)
    if keys.nunique() < MIN_PHOTOS:
        raise InputError(
            f"{ratings} rates {keys.nunique()} photos, too few to split into train, dev and test. Rate at least "
            f"{MIN_PHOTOS}, and preferably some hundreds; `vqar-reward calibrate` needs fewer."
        )
    split = table.split.groupby(keys).transform("first")  # Two copies of a photo stay together.
    corpus = Corpus(table[split == "train"], table[split == "dev"], table[split == "test"])
    for name in SPLITS:
        require_both_classes(getattr(corpus, name), f"the {name} split of {ratings}")

    held_out = set(keys[split != "train"])
    corpus.claims = [caption for caption in claims if caption.split == "test" or caption.photo.key not in held_out]
    if choices:
        chosen = split_by_content(load_choices(choices, images))
        chosen["split"] = chosen.key.map(dict(zip(keys, split, strict=True))).fillna(chosen.split)
        require_winners(chosen, "train")
        corpus.choices = chosen
    if statements:
        all_statements = load_statements(statements, statement_images)
        corpus.statements = [stated for stated in all_statements if stated.photo.key not in held_out]
        for stated in corpus.statements:
            corpus.texts += [text for text in stated.true + stated.false if text]
    if captioned_photos:
        examples = _captioned(captioned_photos)
        corpus.texts += all_captions(examples)
        trainable = (example for example in examples if example.photo.key not in held_out)
        corpus.captioned = list(islice(trainable, pretraining_photos))
    for source in extra_captions:
        corpus.texts += all_captions(_captioned(source))
    if exploits:
        corpus.exploits = _captioned(exploits)
    return corpus


def all_captions(examples: Sequence[Example]) -> list[str]:
    return [text for example in examples for text in example.captions]


def _captioned(source: str | Path) -> list[Example]:
    examples = []
    for example in load_photo_set(source):
        captions = [text for text in map(normalise, example.captions) if text]
        examples.append(Example(example.photo, captions))
    if not any(example.captions for example in examples):
        raise InputError(f"{source} has no captions. Add a .txt beside each photo, or a caption column.")
    return [example for example in examples if example.captions]
