"""Every shipped Accelerate config trains, saves and resumes on CPU processes, and makes one process's update.

DeepSpeed's tests need its extra: pip install -e ".[test,deepspeed]" && pytest tests/test_configs.py
"""

import json
import os
import subprocess
import sys
import zlib
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from conftest import flags
from safetensors.torch import load_file
from stand_ins.cpu_ranks import run_under
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText

from vqar_reward.captioning.tuning import tuning_of
from vqar_trainers import best_of_n, grpo, ppo
from vqar_trainers.captioners import Captioner, Samples

CONFIGS = Path(__file__).parents[1] / "recipes" / "accelerate"
NAMES = sorted(path.stem for path in CONFIGS.glob("*.yaml"))
SHARDED = ["deepspeed", "fsdp"]
_sample = Captioner.sample


def sample_by_photo(captioner, photos, copies=1, max_length=6, temperature=0.0, _=None):
    """A photo gets the same captions whichever process it falls to."""
    seeded = (torch.Generator().manual_seed(zlib.crc32(photo.key.encode())) for photo in photos)
    parts = [_sample(captioner, [p], copies, max_length, temperature, g) for p, g in zip(photos, seeded, strict=True)]
    tokens = pad_sequence([row for part in parts for row in part.tokens], True, captioner.stop_tokens[0])
    mask = pad_sequence([row for part in parts for row in part.mask], True)
    return Samples(tokens, mask, None, [text for part in parts for text in part.texts])


def train_in_every_way(name, folder, shared):
    ranks = int(os.environ["WORLD_SIZE"])
    shared = shared | {"per_device_train_batch_size": 4 // ranks, "eval_photos": 1}  # One process gets no probe photo.

    def run(output, recipe=ppo, **changes):
        recipe.main(flags(**shared | {"output_dir": folder / name / output} | changes))
        assert ranks == 1 or torch.distributed.get_world_size() == ranks

    with mock.patch.object(Captioner, "sample", sample_by_photo):
        run("exact", bf16=False, optim="sgd", learning_rate=0.01, max_grad_norm=0, max_steps=2)
    run("whole", save_steps=3)
    run("resumed", resume_from_checkpoint=folder / name / "whole" / "checkpoint-3")
    run("resumed", resume_from_checkpoint="latest")  # It has finished.
    if name in SHARDED:
        run("lora", use_peft=True, max_steps=2)
        run("chat", model_name_or_path=folder / "smolvlm", max_steps=2)
        run("general", model_name_or_path=folder / "llava_next", max_steps=2)
        run("beams", best_of_n, beam_search=True, model_name_or_path=folder / "smolvlm", max_steps=2)
        run("grpo", grpo, per_device_train_batch_size=3, max_steps=2)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, blip_folder, reward_folder):
    """Each config's folder of runs, all made by one program, which imports the libraries once."""
    folder = tmp_path_factory.mktemp("configs")
    for family in (tiny.smolvlm, tiny.llava_next):
        tiny.save(family, folder / family.__name__)
    (folder / "photos").mkdir()
    for seed in range(9):
        tiny.picture(seed).save(folder / "photos" / f"{seed}.png")
    shared = {
        "model_name_or_path": blip_folder,
        "reward_name_or_path": reward_folder,
        "dataset_name": folder / "photos",
    }
    shared |= {"max_steps": 4, "num_generations": 3, "max_completion_length": 6, "temperature": 1.0, "eval_steps": 2}
    shared |= {"learning_rate": 1e-3, "logging_steps": 1, "use_cpu": True, "disable_tqdm": True}
    names = [name for name in NAMES if name != "deepspeed" or find_spec("deepspeed")]
    words = [sys.executable, __file__, folder, json.dumps(shared, default=str), *names]
    subprocess.run(words, env=os.environ | {"DS_ACCELERATOR": "cpu"}, check=True)

    def of(name):
        if name not in names:
            pytest.skip("DeepSpeed is not installed.")
        assert (folder / name / "done").exists(), (folder / f"{name}.log").read_text()[-3000:]
        return folder / name

    return of


def weights(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder)
    assert model.text_decoder.get_output_embeddings().weight is model.text_decoder.get_input_embeddings().weight
    return model.state_dict()


def divergences(folder):
    return [row["kl"] for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) if "kl" in row]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "one_gpu"])
def test_two_processes_make_the_update_of_one(runs, name, blip_folder):
    alone, start = weights(runs("one_gpu") / "exact"), weights(blip_folder)
    torch.testing.assert_close(weights(runs(name) / "exact"), alone, atol=2e-5, rtol=0)
    assert max((alone[key] - weight).abs().max() for key, weight in start.items()) > 1e-2
    met_by_one, met_by_two = (tuning_of(str(runs(config) / "exact")).photos for config in ("one_gpu", name))
    assert met_by_two == met_by_one and len(met_by_one) == 4


@pytest.mark.parametrize("name", NAMES)
def test_a_run_in_bfloat16_saves_float32_and_resumes_to_the_same_weights(runs, name):
    whole = weights(runs(name) / "whole")
    torch.testing.assert_close(weights(runs(name) / "resumed"), whole, atol=1e-6, rtol=0)
    assert all(weight.dtype == torch.float32 for weight in whole.values())
    assert not any(weight.equal(weight.bfloat16().float()) for key, weight in whole.items() if "query.weight" in key)
    first, *_, last = divergences(runs(name) / "whole")
    assert abs(first) < 1e-4 < abs(last)


@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.parametrize("way", ["lora", "chat", "general", "beams", "grpo"])
def test_other_ways_of_training_run_when_sharded(runs, name, way):
    assert abs(divergences(runs(name) / way)[0]) < 0.02
    (saved,) = (runs(name) / way).glob("*.safetensors")
    assert all(weight.isfinite().all() and weight.numel() for weight in load_file(saved).values())


if __name__ == "__main__":
    folder, shared = Path(sys.argv[1]), json.loads(sys.argv[2])
    with mock.patch("vqar_trainers.monitor.callback.write_run_report"):
        for name in sys.argv[3:]:
            if run_under(
                CONFIGS / f"{name}.yaml", partial(train_in_every_way, name, folder, shared), folder / f"{name}.log"
            ):
                (folder / name / "done").touch()
