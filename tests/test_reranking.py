import numpy as np
import pytest
import tiny
import torch
from scipy.special import logit

from vqar_reward import InputError
from vqar_reward.captioning.generation import warn_of_cut_captions
from vqar_reward.data.images import Photo
from vqar_trainers.captioners import adapt

PHOTOS = [tiny.picture(seed) for seed in range(2)]
BEAMS = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6}


def given_order(choice, key):
    return [row[key] for row in sorted(choice["candidates"], key=lambda row: row["index"])]


@pytest.fixture
def beams():
    model, processor = tiny.make(tiny.blip)
    inputs = processor(PHOTOS, return_tensors="pt")
    return model.generate(**inputs, **BEAMS, return_dict_in_generate=True, output_scores=True), processor


@pytest.mark.parametrize("family", tiny.CAPTIONERS)
@pytest.mark.parametrize("options", [{}, {"do_sample": True}])
def test_every_candidate_meets_its_own_photo(reward, family, options):
    choices = reward.best_captions(*tiny.make(family), PHOTOS, 3, likelihood_weight=0, max_new_tokens=6, **options)
    for photo, choice in zip(PHOTOS, choices, strict=True):
        captions = given_order(choice, "caption")
        scores = reward.score(photo, captions)
        assert len(captions) == 3 and all(len(caption.split()) <= 6 for caption in captions)
        np.testing.assert_allclose(given_order(choice, "score"), scores, atol=1e-5)
        assert choice["caption"] == captions[scores.argmax()]


@pytest.mark.parametrize("family", [tiny.blip, tiny.blip2, tiny.smolvlm, tiny.llava])
def test_one_candidate_is_the_greedy_caption_without_its_prompt(reward, family):
    model, processor = tiny.make(family)
    if family is tiny.blip2:  # Published BLIP-2 tokenizers start a text with this token.
        processor.tokenizer.bos_token, processor.tokenizer.add_bos_token = "<eos>", True
    captioner = adapt(model, processor, "a photo of")
    removed = [*captioner._banned_tokens, len(processor.tokenizer)]
    found = reward.best_captions(model, processor, PHOTOS, 1, prompt="a photo of", suppress_tokens=removed)
    assert [choice["caption"] for choice in found] == captioner.caption(list(map(Photo, PHOTOS)))


def test_the_output_of_generate_is_taken_as_it_comes(reward, beams):
    output, processor = beams
    texts = processor.batch_decode(output.sequences, skip_special_tokens=True)
    expected = [reward.rank(photo, texts[3 * at :][:3])[0]["caption"] for at, photo in enumerate(PHOTOS)]
    for generated in (output, output.sequences, texts):
        assert [choice["caption"] for choice in reward.rerank(PHOTOS, generated, processor)] == expected
    in_one_call = reward.best_captions(*tiny.make(tiny.blip), PHOTOS, 3, batch_size=1, max_new_tokens=6)
    assert [text for choice in in_one_call for text in given_order(choice, "caption")] == texts


@pytest.mark.parametrize("weight", [3.0, 1e6])
def test_the_blend_is_the_logit_plus_weighted_log_prob(reward, beams, weight):
    for at, choice in enumerate(reward.rerank(PHOTOS, *beams, likelihood_weight=weight)):
        merits = logit(given_order(choice, "score")) + weight * beams[0].sequences_scores[3 * at :][:3].numpy()
        assert [row["index"] for row in choice["candidates"]] == np.argsort(-merits).tolist()


def test_a_sample_has_the_captioners_mean_log_prob(reward):
    model, processor = tiny.make(tiny.blip)
    captioner = adapt(model, processor)
    removed = [*captioner._banned_tokens, len(processor.tokenizer)]
    (choice,) = reward.best_captions(model, processor, PHOTOS[0], 8, do_sample=True, suppress_tokens=removed)
    pixels = processor(PHOTOS[0], return_tensors="pt")["pixel_values"]
    for row in choice["candidates"]:
        tokens = captioner.tokenize([row["caption"]], 32)[0][0].tolist()
        policy = model(pixels, torch.tensor([captioner._opening() + tokens])).logits[0].log_softmax(-1)
        assert row["log_prob"] == pytest.approx(policy[range(len(tokens)), tokens].mean().item(), abs=1e-4)


def test_cut_captions_get_a_warning_that_names_the_option(reward, caplog):
    warn_of_cut_captions.cache_clear()
    model, processor = tiny.make(tiny.blip)
    reward.best_captions(model, processor, PHOTOS, 1, max_new_tokens=4, forced_eos_token_id=3)
    assert not caplog.text
    reward.best_captions(model, processor, PHOTOS, 1, max_new_tokens=4, min_new_tokens=4, suppress_tokens=[0, 1, 2, 4])
    assert "limit of 4 tokens and were cut. `max_new_tokens`" in caplog.text


@pytest.mark.parametrize(("tiled", "pictures"), [(False, 1), (True, 5)])
def test_tiles_are_an_option(reward, tiled, pictures):
    model, processor = tiny.make(tiny.smolvlm)
    seen = []
    model.model.vision_model.register_forward_hook(lambda *call: seen.append(len(call[2].last_hidden_state)))
    reward.best_captions(model, processor, PHOTOS[0], 1, image_splitting=tiled, max_new_tokens=1)
    assert seen == [pictures]


def test_the_gate_abstains_below_the_threshold(reward):
    captions = [tiny.sentence(0)] * 2
    scores = reward.score(PHOTOS, captions)
    choices = reward.rerank(PHOTOS, captions, threshold=scores.mean())
    assert [choice["caption"] is None for choice in choices] == (scores < scores.mean()).tolist()
    assert all(choice["candidates"] for choice in choices)


def test_mistakes_name_the_fix(reward, beams):
    with pytest.raises(InputError, match="3 captions cannot be divided evenly among 2 photos"):
        reward.rerank(PHOTOS, ["a dog"] * 3)
    with pytest.raises(InputError, match="`processor`"):
        reward.rerank(PHOTOS, beams[0])
    with pytest.raises(InputError, match="output_scores=True"):
        reward.rerank(PHOTOS, ["a dog"] * 2, likelihood_weight=1)


def test_a_chat_prompt_is_never_scored_as_part_of_the_caption(reward):
    model, processor = tiny.make(tiny.llava)
    inputs = processor(text="<image> a photo of", images=tiny.picture(0), return_tensors="pt")
    output, length = model.generate(**inputs, max_new_tokens=3), inputs.input_ids.shape[1]
    with pytest.raises(InputError, match="prompt_length"):
        reward.rerank([tiny.picture(0)], output, processor)
    (choice,) = reward.rerank([tiny.picture(0)], output, processor, prompt_length=length)
    assert choice["caption"] == processor.decode(output[0, length:], skip_special_tokens=True).strip()
