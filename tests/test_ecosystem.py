"""The reward inside other Hugging Face libraries."""

import shutil

import datasets
import evaluate
import numpy as np
import pytest
import tiny

import vqar_reward
from vqar_reward import VQARReward

PHOTOS, CAPTIONS = [tiny.picture(seed) for seed in range(5)], [tiny.sentence(seed) for seed in range(5)]


@pytest.mark.parametrize("decode", [True, False])
def test_a_dataset_can_be_mapped_in_batches(reward, decode):
    rows = datasets.Dataset.from_dict({"image": PHOTOS, "caption": CAPTIONS})
    rows = rows.cast_column("image", datasets.Image(decode=decode))
    scored = rows.map(lambda b: {"score": reward.score(b["image"], b["caption"])}, batched=True, batch_size=2)
    np.testing.assert_allclose(scored["score"], reward.score(PHOTOS, CAPTIONS), atol=1e-5)


@pytest.mark.parametrize("as_paths", [True, False])
def test_the_metric_loads_in_evaluate(reward, tmp_path, as_paths):
    paths = [str(tmp_path / f"{at}.png") for at in range(5)]
    for photo, path in zip(PHOTOS, paths, strict=True):
        photo.save(path)
    metric = evaluate.load(vqar_reward.METRIC, cache_dir=str(tmp_path))
    found = metric.compute(predictions=CAPTIONS, images=paths if as_paths else PHOTOS, model=reward)
    assert found["scores"] == pytest.approx(reward.score(PHOTOS, CAPTIONS), abs=1e-5)
    assert found["vqar"] == pytest.approx(np.mean(found["scores"]))


def test_a_reward_saved_with_its_backbone_needs_nothing_else(reward, backbone, tmp_path):
    expected = reward.score(PHOTOS, CAPTIONS)
    reward.config.backbone = "nowhere/to-be-found"
    reward.save_pretrained(tmp_path / "saved", include_backbone=True)
    moved = shutil.move(tmp_path / "saved", tmp_path / "moved")
    loaded = VQARReward.from_pretrained(moved, dtype="float32", local_files_only=True, cache_dir=tmp_path / "empty")
    np.testing.assert_array_equal(loaded.score(PHOTOS, CAPTIONS), expected)

    loaded.save_pretrained(tmp_path / "light", include_backbone=False)
    assert not VQARReward.from_pretrained(tmp_path / "light").config.includes_backbone
