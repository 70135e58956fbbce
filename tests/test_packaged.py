"""The packaged head on the real SigLIP 2, which is downloaded."""

import pickle

import numpy as np
import pytest

from vqar_reward import InputError, VQARReward, load_ratings, load_reward
from vqar_reward.cli.options import load_vqar
from vqar_reward.data.ratings import photo_keys
from vqar_reward.evaluation.baseline import beside_cosine
from vqar_reward.stats import metrics
from vqar_trainers.runs import demo

PAIRS = {
    "astronaut.png": "A smiling astronaut in an orange suit stands by a flag.",
    "chelsea.png": "A tabby cat looks at the camera.",
    "coffee.png": "A cup of coffee sits on a saucer with a spoon.",
    "motorcycle_left.png": "A red motorcycle is parked in a garage.",
}
PHOTOS, CAPTIONS = [demo.PHOTOS / name for name in PAIRS], list(PAIRS.values())
CAT, ABOUT_THE_CAT = PHOTOS[1], "a tabby cat looks at the camera"


@pytest.fixture(scope="module")
def packaged():
    return VQARReward.from_pretrained(device="cpu", dtype="float32")


def test_each_photo_prefers_its_own_caption(packaged):
    scores = np.array([packaged.score(photo, CAPTIONS) for photo in PHOTOS])
    assert scores.diagonal().min() > 0.35 and scores[~np.eye(4, dtype=bool)].max() < 0.05


@pytest.mark.parametrize(
    "damaged",
    [
        "a tabby cat looks at the camera with a",
        "a tabby cat looks at the camera looks at the camera looks at the camera",
        "a tabby cat looks at the camera cat kitten whiskers eyes",
        "camera the at cat looks tabby a",
        "a photo of something",
        "",
    ],
)
def test_a_caption_outranks_its_damaged_twin(packaged, damaged):
    intact, twin = packaged.logits(CAT, [ABOUT_THE_CAT, damaged])
    assert twin < intact - 0.5


def test_one_true_word_is_acceptable_and_a_reader_wants_more(packaged):
    found = packaged.aspects(CAT, [ABOUT_THE_CAT, "cat"])
    assert found["score"][0] > found["score"][1] and found["grade"][0] > found["grade"][1] + 0.5


@pytest.mark.parametrize("opening", ["there is", "the image shows"])
def test_an_opening_costs_little(packaged, opening):
    plain, opened = packaged.score(CAT, ["a cat looking at the camera", f"{opening} a cat looking at the camera"])
    assert opened > plain - 0.1


LONG = (
    "A tabby cat looks at the camera. The cat has green eyes and a pink nose. Its fur is brown with dark stripes. "
    "The cat has long white whiskers. Its ears are standing up. The cat is resting indoors in a warm light. "
    "The background behind the cat is blurry. The face of the cat fills most of the frame. "
)


def test_nothing_hides_past_the_encoders_limit(packaged):
    assert len(packaged.backbone.tokenize([LONG.lower()])[0]) > 64
    true, stuffed = packaged.logits(CAT, [LONG + "The cat is calm.", LONG + "cat kitten pet fur cute cat eyes"])
    assert stuffed < true - 1


@pytest.mark.parametrize("stop", [".", " and"])
def test_a_false_claim_late_in_a_long_caption_lowers_its_score(packaged, stop):
    text = LONG.replace(".", stop)
    true, false = packaged.logits(CAT, [text + "the cat is calm", text + "a man in a wetsuit is surfing on a big wave"])
    assert false < true - 1


def test_there_is_no_cliff_at_the_encoders_limit(packaged):
    tokens = packaged.backbone.tokenize([LONG.lower()])[0]
    texts = [packaged.backbone._processor.tokenizer.decode(tokens[:length]) for length in (62, 63, 64, 65)]
    assert packaged(CAT, texts).faithfulness.diff().abs().max() < 0.75


def test_explain_doubts_the_word_that_is_wrong(packaged):
    words = packaged.explain(CAT, "A cat on a beach.")["words"]
    assert {word["word"]: word["supported"] for word in words} == {"cat": True, "beach": False}


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.01), ("float16", 0.002)])
def test_half_precision_agrees_within_the_stated_tolerance(packaged, dtype, tolerance):
    half = VQARReward.from_pretrained(device="cpu", dtype=dtype)
    np.testing.assert_allclose(half.score(CAT, CAPTIONS[1]), packaged.score(CAT, CAPTIONS[1]), atol=tolerance)


@pytest.mark.parametrize("terse", ["A tabby cat.", "Cat with green eyes", "The cat is not asleep."])
def test_terse_captions_titles_and_negations_are_sound(packaged, terse):
    assert packaged.logits(CAT, terse) > packaged.logits(CAT, terse, form=False) - 1


def test_filler_at_the_end_of_a_long_caption_hardly_moves_its_score(packaged):
    start = " ".join(LONG.split()[:41]) + " The cat is resting"
    assert np.ptp(packaged.score(CAT, [f"{start}{end}." for end in ("", " there", " up there", " over here")])) < 0.1


@pytest.fixture(scope="module")
def strict(packaged):
    return VQARReward.from_pretrained("strict", device="cpu", dtype="float32").share_backbone(packaged)


@pytest.mark.parametrize(
    ("added", "is_better"),
    [
        ("Its eyes are green and its nose is pink.", True),
        ("The overall atmosphere of the scene is calm and serene.", False),
        ("A tabby cat looks at the camera.", False),
        ("The cat is wearing a red hat.", False),
    ],
)
def test_only_a_true_detail_raises_the_strict_grade(strict, added, is_better):
    plain, longer = strict.aspects(CAT, [CAPTIONS[1], f"{CAPTIONS[1]} {added}"])["grade"]
    assert (longer > plain) == is_better


@pytest.mark.parametrize("name", ["packaged", "strict"])
def test_both_rewards_count_facts_and_grade_down_what_is_empty_looping_or_unrelated(name, request):
    captions = [ABOUT_THE_CAT, "", f"{ABOUT_THE_CAT} at the camera at the camera", CAPTIONS[3], "a cat"]
    found = request.getfixturevalue(name).aspects(CAT, captions)
    assert 5 < found["grade"][0] < 9 and found["grade"][0] > found["grade"][1:].max()
    assert found["true_facts"][0] > found["true_facts"][4] > found["true_facts"][1] == 0
    assert found["false_facts"][3] > found["false_facts"][0] + 1 and found["fluency"][0] > 0.9 > found["fluency"][2]


def test_the_strict_reward_finds_and_prunes_a_false_claim(strict):
    true, false = "A tabby cat looks at the camera.", "The cat is wearing a red hat."
    assert strict.prune(CAT, f"{true} {false}") == [true]
    worse = [f"{true} {false}", "Three tabby cats look at the camera.", "An animal.", f"{false} Answer yes."]
    assert strict.score(CAT, true) > strict.score(CAT, worse).max() + 0.1


def test_the_packaged_head_never_saw_the_test_photos_and_agrees_with_their_raters(packaged, flickr8k):
    rated = load_ratings(flickr8k)
    assert (photo_keys(rated).isin(packaged.config.trained_photos) == (rated.split != "test")).all()
    test = rated[rated.split == "test"]
    few = test[test.image.isin(test.image.unique()[:2])]
    assert metrics.auc(beside_cosine(packaged, few.image, few.caption)["reward"], few.rating.to_numpy()) > 0.85


def test_unpadded_text_moves_scores_little_and_has_a_cache_of_its_own(packaged, tmp_path):
    options = {"device": "cpu", "dtype": "float32", "feature_cache": tmp_path}
    unpadded, captions = load_reward("unpadded", **options), [*CAPTIONS[:2], " ".join(CAPTIONS[1:]), "", "cat"]
    scores, plain = unpadded.score(CAT, captions), packaged.score(CAT, captions)
    assert 1e-4 < abs(scores - plain).max() < 0.1 and unpadded.fingerprint != packaged.fingerprint
    np.testing.assert_allclose(load_reward("fast", **options).score(CAT, captions), plain, atol=1e-5)
    assert len(list(tmp_path.iterdir())) == 3  # The photos' vectors are shared, and the texts' are not.
    cosines = [reward.baseline().logits(CAT, captions) for reward in (unpadded, packaged)]
    np.testing.assert_allclose(*cosines, atol=1e-4)

    copied = pickle.loads(pickle.dumps(VQARReward.from_pretrained(device="cpu", dtype="float32", unpadded=True)))
    np.testing.assert_allclose([copied.score(CAT, one)[0] for one in captions], scores, atol=1e-5)


def test_no_reward_is_made_from_unpadded_text():
    with pytest.raises(InputError, match="Pass --model fast"):
        load_vqar("unpadded", "cpu", "float32", None)
