"""Splitting a caption into claims, and putting some of them together again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqar_reward.claims.pruning import keep_claims
from vqar_reward.claims.splitting import LONGEST_CLAIM, claim_texts, split_claims
from vqar_reward.text.chat_output import answer
from vqar_reward.text.health import is_cut_off, repeats_a_phrase
from vqar_reward.text.sentences import whole_sentences
from vqar_reward.text.words import normalise, words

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
        ("A bus stops on Elm Ave. at dusk.", ["A bus stops on Elm Ave. at dusk."]),
        ("A tree approx. 30 ft. high stands here.", ["A tree approx. 30 ft. high stands here."]),
        ("The bowl is the cat's. A dog's lies near.", ["The bowl is the cat's.", "A dog's lies near."]),
        ('It reads "Go on; we are all here. Yes!" in red.', ['It reads "Go on; we are all here. Yes!" in red.']),
        ('A 5" nail lies here. A 6" one too.', ['A 5" nail lies here.', 'A 6" one too.']),
        ('"A dog runs. A cat sits."', ['"A dog runs.', 'A cat sits."']),
        ("# Scene\r\n\r\n1) A dog\r\n  - red collar", ["Scene", "A dog", "red collar"]),
        ("A dog runs across the\ngrass.", ["A dog runs across the\ngrass."]),
        ("dog, red collar, 1,000 leaves", ["dog", "red collar", "1,000 leaves"]),
        ("A tall, thin, old man", ["A tall, thin, old man"]),
    ],
)
def test_claims_are_sentences_and_clauses(caption, claims):
    assert [claim.text for claim in split_claims(caption)] == claims
    assert claim_texts(caption.lower()) == claim_texts(caption) == claim_texts(caption.upper())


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


RUN_ON = f"A man stands {'beside a tall wooden shelf, ' * 6}and wears a hat."


@pytest.mark.parametrize(
    ("caption", "pruned"),
    [
        ("Dr. Ito has a hat. The hall is lit.", "The hall is lit."),
        ('A note says "Halt. Bring a hat." A van waits.', "A van waits."),
        (f"{RUN_ON} A dog sits.", "A dog sits."),
        ("a dog\na hat\ngreen grass", "a dog\ngreen grass"),
        ("dog, hat, grass, sky", "dog, grass, sky"),
        ("एक कुत्ता दौड़ता है। एक hat है। घास हरी है।", "एक कुत्ता दौड़ता है। घास हरी है।"),
        ("1. A hat.\n2. A dog.\n3. A hat again.", "2. A dog."),
        ("Seen:\n- A hat. A dog.\n- A cat.", "Seen:\n- A dog.\n- A cat."),
        ("**Clothes:**\n- A hat\n\n## Pets\n- A dog", "## Pets\n- A dog"),
        ("A dog sits. A hat lies near. It is red. Its brim is wide. The sky is blue.", "A dog sits. The sky is blue."),
        ("A man sits. He has a hat. He smiles.", "A man sits. He smiles."),
        ("A hat lies here. It is a sunny day. \U0001f31e", "It is a sunny day. \U0001f31e"),
        ("2024", "2024"),
        ("\U0001f415\U0001f408", "\U0001f415\U0001f408"),
    ],
)
def test_pruning_the_hat_leaves_whole_sentences(caption, pruned):
    claims = split_claims(caption)
    assert keep_claims(caption, claims, ["hat" not in claim.text for claim in claims]) == pruned


@given(st.lists(PIECES, max_size=40).map(" ".join), st.randoms(use_true_random=False))
def test_pruning_only_takes_words_away(caption, rng):
    claims, left = split_claims(caption), iter(words(caption))
    assert all(word in left for word in words(keep_claims(caption, claims, [rng.random() < 0.6 for _ in claims])))


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("A dog runs. A cat is", "A dog runs."),
        ("A dog runs.\n\nThings:\n1.", "A dog runs."),
        ("A dog", ""),
        ("Go!", "Go!"),
    ],
)
def test_a_sentence_that_a_limit_cut_is_dropped(text, whole):
    assert whole_sentences(text) == whole


def test_a_lists_items_stay_apart_and_a_hyphen_still_joins():
    assert normalise("- A dog\n- t - shirt\n* grass.") == "a dog. t-shirt. grass"


@pytest.mark.parametrize(
    ("text", "caption"),
    [
        ("<|begin_of_box|>A dog.<|end_of_box|><|im_end|>", "A dog."),
        ("</s><s>A dog.</s><pad><pad>", "A dog."),
        ("<|im_start|>assistant\nA dog.<end_of_utterance>", "A dog."),
        ("<s><think>I see the </think> mark</think>A dog.", "A dog."),
        ("A page with a <think> tag and a dog", None),
        ("It shows <think> and </think> as well as `<answer>` in print", None),
    ],
)
def test_control_tokens_go_and_tags_that_are_spoken_of_stay(text, caption):
    assert answer(text) == (caption or text)


@pytest.mark.parametrize(
    ("caption", "loops"),
    [
        ("A girl in a red coat walks ahead of a girl in a blue coat.", False),
        ("The image shows a tennis court. The tennis court is blue. A man is on the tennis court.", False),
        ("A train in a train station, and two people hand in hand", False),
        ("a man in a suit and a man in a suit", True),
        ("a dog looks up looks up at us", True),
        ("a dog dog dog", True),
        ("The sky is blue. A dog runs. The sky is blue.", True),
    ],
)
def test_a_loop_is_found_and_prose_is_left_alone(caption, loops):
    assert repeats_a_phrase(caption) == loops


@pytest.mark.parametrize(
    ("caption", "cut"),
    [
        ("Two cooks with their hats on.", False),
        ("a man with a hat on", False),
        ("a man with a dog sitting on", True),
        ("A dog and a.", True),
    ],
)
def test_a_last_particle_is_no_cut(caption, cut):
    assert is_cut_off(caption) == cut
