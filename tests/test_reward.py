import io
import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from scipy.special import expit
from transformers import AutoModel, AutoTokenizer

from vqar_reward import InputError, VQARReward, load_reward
from vqar_reward.frozen.backbone import windows
from vqar_reward.reward.config import VQARConfig
from vqar_reward.reward.form_critic import FormCritic

PHOTOS = [tiny.picture(seed) for seed in range(4)]
CAPTIONS = ["a red dog runs on the grass", "a cat", "two white bird sits in the snow with a man and a horse " * 3, ""]


def fresh(folder, **options):
    """An instance with an empty feature cache."""
    return VQARReward.from_pretrained(folder, **{"device": "cpu", "dtype": "float32"} | options)


def test_a_score_is_the_sigmoid_of_the_logit(reward):
    scores = reward.score(PHOTOS, CAPTIONS)
    assert isinstance(scores, np.ndarray) and scores.shape == (4,)
    np.testing.assert_allclose(scores, expit(reward.logits(PHOTOS, CAPTIONS)))


def test_swapping_photos_changes_scores(reward):
    assert (abs(reward.logits(PHOTOS, CAPTIONS) - reward.logits(PHOTOS[::-1], CAPTIONS)) > 1e-3).all()


def test_a_score_does_not_depend_on_its_batch(reward_folder):
    together = fresh(reward_folder).logits(PHOTOS, CAPTIONS)
    alone = [fresh(reward_folder).logits(photo, text)[0] for photo, text in zip(PHOTOS, CAPTIONS, strict=True)]
    np.testing.assert_allclose(alone, together, atol=1e-4)
    np.testing.assert_allclose(fresh(reward_folder).logits(PHOTOS[::-1], CAPTIONS[::-1])[::-1], together, atol=1e-4)


def test_every_form_of_an_image_scores_the_same(reward, tmp_path):
    path, array = tmp_path / "photo.png", np.array(PHOTOS[0])
    PHOTOS[0].save(path)
    forms = [path, str(path), path.read_bytes(), {"bytes": None, "path": str(path)}, array, array / 255]
    forms.append(torch.tensor(array).permute(2, 0, 1))
    expected = reward.logits(PHOTOS[0], CAPTIONS[0])[0]
    np.testing.assert_allclose(reward.logits(forms, [CAPTIONS[0]] * len(forms)), expected, atol=1e-4)


def test_case_spacing_and_a_final_stop_do_not_matter(reward):
    assert len(set(reward.score(PHOTOS[0], ["a red dog, sits", "A red  dog , sits .", " A RED dog,sits.\n"]))) == 1


def test_text_vectors_equal_those_of_plain_transformers(reward, backbone):
    model, texts = AutoModel.from_pretrained(backbone), CAPTIONS[:2]
    tokenizer, length = AutoTokenizer.from_pretrained(backbone), model.config.text_config.max_position_embeddings
    rows = [[*row, tokenizer.eos_token_id] for row in tokenizer(texts, add_special_tokens=False).input_ids]
    padded = torch.tensor([row + [tokenizer.pad_token_id] * (length - len(row)) for row in rows])
    plain = torch.nn.functional.normalize(model.text_model(padded).pooler_output)
    torch.testing.assert_close(reward.backbone.texts(texts), plain)


def test_text_past_the_encoders_limit_counts(reward):
    opening = "a red dog runs on the grass . " * 5
    first, second = reward(PHOTOS[0], [opening + "a white cat sits", opening + "a black horse runs"]).faithfulness
    assert abs(first - second) > 1e-3


@given(st.integers(0, 300), st.integers(2, 63))
def test_windows_cover_every_token(length, size):
    pieces = windows(list(range(length)), size)
    assert {token for piece in pieces for token in piece} == set(range(length))
    assert {len(piece) for piece in pieces} == {min(length, size)}


def test_the_form_penalty_saturates():
    penalty = FormCritic(VQARConfig()).penalty
    assert penalty(torch.tensor([4.0, 20.0])).tolist() == [0, 0]
    assert (penalty(torch.tensor([-20.0, -2.0, 0.0, 2.5])).diff() > 0).all()


def test_rank_sorts_and_keeps_the_order_of_ties(reward):
    captions = ["a cat", CAPTIONS[0], "A cat.", "a blue man sits on the beach"]
    scores, ranked = reward.score(PHOTOS[0], captions), reward.rank(PHOTOS[0], captions)
    order = [row["index"] for row in ranked]
    assert order.index(2) == order.index(0) + 1
    assert [row["score"] for row in ranked] == sorted(scores, reverse=True)
    assert [row["caption"] for row in ranked] == [captions[index] for index in order]
    assert reward.rank(PHOTOS[0], captions, top_k=2) == ranked[:2]


def test_no_captions_give_no_scores(reward):
    assert reward.score([], []).shape == (0,)
    assert reward.rank(PHOTOS[0], []) == []


@pytest.mark.parametrize(
    ("images", "captions", "message"),
    [
        (PHOTOS[:2], CAPTIONS[:3], "2 images and 3 captions"),
        ("absent.jpg", "a dog", "absent.jpg does not exist"),
        (b"text", "a dog", "not an image"),
        (PHOTOS[0], [None], "must be a string"),
        (PHOTOS[0], "a" * 5001, "limit is 5,000"),
    ],
)
def test_bad_pairs_name_the_cause(reward, images, captions, message):
    with pytest.raises(InputError, match=message):
        reward.score(images, captions)


def test_pessimism_subtracts_the_uncertainty(reward):
    spread = reward.uncertainty(PHOTOS, CAPTIONS)
    assert (spread > 0).all()
    pessimistic = reward.logits(PHOTOS, CAPTIONS, pessimism=2)
    np.testing.assert_allclose(pessimistic, reward.logits(PHOTOS, CAPTIONS) - 2 * spread, atol=1e-5)


def test_explain_gives_the_score_and_each_claim(reward):
    explanation = reward.explain(PHOTOS[0], "A red dog runs on the grass.")
    assert explanation["score"] == pytest.approx(reward.score(PHOTOS[0], CAPTIONS[0])[0], abs=1e-6)
    assert [word["word"] for word in explanation["words"]] == ["red", "dog", "runs", "grass"]
    assert explanation["well_formedness"] > reward.explain(PHOTOS[0], "a red dog runs on the")["well_formedness"]
    assert reward.explain(PHOTOS[0], "")["words"] == []


def test_drift_grows_away_from_the_training_captions(reward):
    assert reward.drift([tiny.sentence(seed) for seed in range(30)]) < reward.drift(["two two", "with with , of"]) / 3


def test_drift_takes_one_string_as_one_caption(reward):
    assert reward.drift("a red dog") == reward.drift(["a red dog"])


def test_a_local_backbone_with_new_weights_gets_new_features(reward, backbone, tmp_path):
    reward.config.backbone = str(shutil.copytree(backbone, tmp_path / "backbone"))
    reward.save_pretrained(tmp_path / "reward")
    before = fresh(tmp_path / "reward", feature_cache=tmp_path / "cache").logits(PHOTOS, CAPTIONS)
    tiny.siglip()[0].save_pretrained(tmp_path / "backbone")
    after = fresh(tmp_path / "reward", feature_cache=tmp_path / "cache").logits(PHOTOS, CAPTIONS)
    np.testing.assert_allclose(after, fresh(tmp_path / "reward").logits(PHOTOS, CAPTIONS), atol=1e-5)
    assert abs(after - before).max() > 0.01


@pytest.mark.parametrize(
    "wrap",
    [str, lambda text: [{"role": "assistant", "content": text}], lambda text: [{"content": [{"text": text}]}]],
)
def test_the_trl_reward_gives_logits_for_each_form_of_completion(reward, wrap):
    function = pickle.loads(pickle.dumps(reward.as_trl_reward()))
    assert not isinstance(function, torch.nn.Module)
    expected, completions = reward.logits(PHOTOS, CAPTIONS), list(map(wrap, CAPTIONS))
    assert function(prompts=[""] * 4, completions=completions, image=PHOTOS, other=1) == pytest.approx(expected)
    assert function(completions=completions, images=[[photo] for photo in PHOTOS]) == pytest.approx(expected)


def test_saving_and_loading_keeps_scores_and_writes_no_pickle(reward, tmp_path):
    reward.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"README.md", "config.json", "model.safetensors"}
    np.testing.assert_array_equal(fresh(tmp_path).score(PHOTOS, CAPTIONS), reward.score(PHOTOS, CAPTIONS))
    assert isinstance(AutoModel.from_pretrained(tmp_path), VQARReward)


def test_push_to_hub_uploads_a_folder_that_loads(reward):
    def upload(repo_id, folder_path, revision, ignore_patterns):
        assert "VQAR reward" in Path(folder_path, "README.md").read_text()
        return repo_id, fresh(folder_path).score(PHOTOS, CAPTIONS)

    with mock.patch("vqar_reward.hub.HfApi") as api:
        api().create_repo().repo_id, api().upload_folder = "someone/reward", upload
        repo_id, scores = reward.push_to_hub("reward")
    assert repo_id == "someone/reward"
    np.testing.assert_array_equal(scores, reward.score(PHOTOS, CAPTIONS))


def test_a_missing_tensor_is_an_error(reward, tmp_path):
    reward.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["heads.0.direct.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks the tensor heads\.0\.direct\.weight"):
        fresh(tmp_path)


def test_a_newer_format_is_refused(reward, tmp_path):
    reward.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        fresh(tmp_path)


def test_another_kind_of_model_is_refused(blip_folder):
    with pytest.raises(InputError, match="holds no VQAR reward"):
        fresh(blip_folder)


def test_a_callers_modes_do_not_reach_the_scores(reward_folder):
    expected, reward = fresh(reward_folder).logits(PHOTOS, CAPTIONS), fresh(reward_folder).train().half()
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(reward.logits(PHOTOS, CAPTIONS), expected)


def test_loading_and_scoring_change_no_global_state(reward_folder):
    before = torch.get_rng_state()
    fresh(reward_folder).score(PHOTOS, CAPTIONS)
    assert torch.get_rng_state().equal(before)
    assert torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32


def test_threads_can_share_an_instance(reward_folder):
    def png(seed):
        buffer = io.BytesIO()
        tiny.picture(seed).save(buffer, "PNG")
        return buffer.getvalue()

    photos, captions = list(map(png, range(32))), list(map(tiny.sentence, range(32)))
    with ThreadPoolExecutor(8) as pool:
        threaded = np.concatenate(list(pool.map(fresh(reward_folder).logits, photos, captions)))
    np.testing.assert_allclose(threaded, fresh(reward_folder).logits(photos, captions), atol=1e-4)


@pytest.mark.parametrize(
    ("statement", "heavy"),
    [("from vqar_reward import VQARReward", "trl peft matplotlib vqar_trainers"), ("import vqar_reward.cli", "torch")],
)
def test_imports_stay_light(statement, heavy):
    code = f"import sys; {statement}; print(sorted(set({heavy.split()}) & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_unpadded_text_is_refused_for_another_backbone(reward_folder):
    with pytest.raises(InputError, match="needs the backbone google/siglip2"):
        load_reward(reward_folder, unpadded=True)
