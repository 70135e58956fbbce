"""What feeds a step: photos that are decoded once, at the size that is needed, and logits a chunk at a time."""

import io
import json
import pickle

import layouts
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file
from test_captioners import PHOTOS, draw
from test_ppo import trainer_for
from transformers import AutoModelForImageTextToText

from vqar_reward import VQARReward, ragged
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example
from vqar_trainers import detail_reward, load_photo_set, merge
from vqar_trainers.captioners import adapt
from vqar_trainers.core.batches import DecodedPhotos, RolloutSampler
from vqar_trainers.runs.resuming import without_precision


def jpeg(seed, size):
    tiny.picture(seed).resize(size).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(("side", "size"), [(600, (800, 600)), (300, (400, 300)), (100, (200, 150)), (8, (100, 75))])
def test_a_photo_is_reduced_as_far_as_its_shorter_side_allows_and_its_features_are_kept_apart(side, size):
    whole, reduced = Photo(jpeg(0, (800, 600))), Photo(jpeg(0, (800, 600)), needed_side=side)
    assert reduced.open().size == size and (reduced.key == whole.key) == (size == (800, 600))


def test_a_photo_is_decoded_once_for_all_models_and_passes(strict, tmp_path, monkeypatch):
    decoded, draft = [], Image.Image.convert
    monkeypatch.setattr("vqar_reward.data.images._eight_bit", lambda image: decoded.append(image.size) or draft(image))
    photos = [Example(Photo(jpeg(seed, (320, 256))), []) for seed in range(8)]
    trainer_for(tmp_path, [strict.as_trl_reward(), detail_reward], photos=photos, num_iterations=2).train()
    assert decoded == [(40, 32)] * 8


def test_a_users_own_reward_gets_the_whole_photo(tmp_path):
    sizes = set()

    def by_width(completions, image, **_):
        sizes.update(picture.size for picture in image)
        return list(map(len, completions))

    trainer_for(tmp_path, by_width, photos=[Example(Photo(jpeg(0, (320, 256))), [])], max_steps=1).train()
    assert sizes == {(320, 256)}


def test_workers_change_nothing_but_the_time(run, graded_folder, tmp_path):
    folders = (
        run(reward_name_or_path=graded_folder, dataloader_num_workers=count, output_dir=tmp_path / str(count))
        for count in (0, 2)
    )
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in folders), atol=0, rtol=0)


@pytest.mark.parametrize("family", tiny.CAPTIONERS)
def test_no_family_makes_all_of_its_logits_at_once(family, monkeypatch):
    model, processor = tiny.make(family)
    captioner = adapt(model, processor)
    samples, rows = draw(captioner), []
    monkeypatch.setattr("vqar_trainers.captioners.captioner._LOGITS_AT_ONCE", 30 * captioner._vocabulary)
    head = (model.text_decoder if family is tiny.blip else model).get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
    found, _ = captioner.log_probs(PHOTOS, samples.tokens, 1.5)
    torch.testing.assert_close(found[samples.mask], samples.log_probs[samples.mask], atol=1e-4, rtol=0)
    assert max(rows) <= 30 < samples.mask.sum()


@pytest.mark.parametrize("change", ["capped", "scaled"])
def test_a_model_that_changes_its_logits_after_the_head_keeps_them(change):
    model, processor = tiny.make(tiny.llava_next)
    model.config.text_config.final_logit_softcapping = 0.5 if change == "capped" else None

    def changed(_, __, output):
        output.logits = 0.5 * (output.logits / 0.5).tanh() if change == "capped" else 3 * output.logits

    model.register_forward_hook(changed)
    captioner = adapt(model, processor)
    samples = draw(captioner)
    found, _ = captioner.log_probs(PHOTOS, samples.tokens, 1.5)
    torch.testing.assert_close(found[samples.mask], samples.log_probs[samples.mask], atol=1e-4, rtol=0)


def test_ragged_groups_are_pooled_and_padded_as_a_loop_would():
    values, groups = torch.arange(10.0).view(5, 2), [[4, 0], [], range(1, 4)]
    assert ragged.pooled(values, groups, "mean").tolist() == [[4, 5], [0, 0], [4, 5]]
    assert ragged.padded(values[:, 0], groups, -1).tolist() == [[8, 0, -1], [-1, -1, -1], [2, 4, 6]]


def test_an_adapter_trains_on_four_bits_and_merges_into_a_stock_model(run, tmp_path):
    start = tiny.save(tiny.smolvlm, tmp_path / "start")
    tuned = run(model_name_or_path=start, use_peft=True, load_in_4bit=True, learning_rate=0.02, prompt="a photo")
    first, *_, last = (json.loads(line).get("kl") for line in (tuned / "metrics.jsonl").read_text().splitlines()[1:])
    assert abs(first) < 0.02 < abs(last)

    merge.main(["--model_name_or_path", str(tuned), "--output_dir", str(tmp_path / "merged")])
    assert not hasattr(AutoModelForImageTextToText.from_pretrained(tmp_path / "merged"), "peft_config")
    adapted, merged, untuned = (adapt(*load_captioner(str(folder))) for folder in (tuned, tmp_path / "merged", start))
    tokens = draw(adapted).tokens
    found = [captioner.log_probs(PHOTOS, tokens)[0].detach().numpy() for captioner in (adapted, merged, untuned)]
    assert merged.prompt == "a photo" and np.allclose(*found[:2], atol=1e-3) and not np.allclose(*found[1:], atol=1e-2)


def test_a_dataset_reaches_a_worker_that_is_spawned(strict, photo_folder):
    photos = load_photo_set(layouts.as_saved_dataset(photo_folder, [("200.png", "a dog"), ("201.png", "a cat")]))
    example, error = pickle.loads(pickle.dumps(DecodedPhotos(photos, strict.photo_needs)))[1]
    assert (example.captions, error, len(example.photo.resized)) == (["a cat"], None, 2)


def test_the_order_of_photos_follows_from_the_steps_taken():
    def order(step):
        return list(RolloutSampler(range(8), 4, 2, 0, lambda: step))

    assert order(0) == order(3) != order(4) == order(7)


def test_a_batch_that_is_split_for_its_memory_gets_the_same_verdicts(strict, monkeypatch):
    captions = ["A dog runs. A red dog runs. Two birds.", "", "A cat sits. A cat is on the snow.", "A dog.\n\uff9f"]

    def repeats():
        return [verdict.repeats for found in strict.verdicts(tiny.picture(0), captions) for verdict in found]

    torch.nn.init.ones_(strict.probes.repeat.weight)
    together = repeats()
    monkeypatch.setattr("vqar_reward.reward.probes._MOST_CELLS", 1)
    assert repeats() == pytest.approx(together, abs=1e-5) and len(set(together)) > 3


def test_a_reward_in_another_precision_is_the_same_for_resuming(strict_folder):
    single, half = (
        VQARReward.from_pretrained(strict_folder, dtype=name).fingerprint for name in ("float32", "bfloat16")
    )
    assert single != half and without_precision(single) == without_precision(half)
