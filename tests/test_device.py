"""Everything that a GPU would run, on a pretend device that enforces CUDA's rules. It is no substitute for a GPU."""

import json
import os
import subprocess
import sys
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


@check
def the_device_refuses_what_cuda_refuses(given):
    there, here = torch.ones(2, device=DEVICE), torch.ones(2)
    mistakes = [lambda: there + here, there.numpy, lambda: here[there.long()]]
    for mistake in [*mistakes, lambda: torch.multinomial(there, 1, generator=torch.Generator())]:
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


@check
def both_rewards_score_explain_and_rerank(given):
    captions = ["a dog runs. a cat sits", "a red dog runs on the snow. " * 9, ""]
    for name in ("fast", "strict", "graded"):
        here, there = (VQARReward.from_pretrained(given[name], device=d, dtype="float32") for d in ("cpu", DEVICE))
        assert there.logits(tiny.picture(0), captions) == pytest.approx(
            here.logits(tiny.picture(0), captions), abs=1e-4
        )
        grades = (reward.grades(tiny.picture(0), captions) for reward in (here, there))
        assert next(grades) == pytest.approx(next(grades), abs=1e-3)
        assert len(there.explain(tiny.picture(0), captions[0])["claims"]) == 2 and there.drift(captions) > 0
    model, processor = tiny.make(tiny.blip)
    for options in ({}, {"do_sample": True}):
        choices = there.best_captions(model.to(DEVICE), processor, [tiny.picture(0)], 2, max_new_tokens=4, **options)
        assert 0 < choices[0]["score"] < 1


@check
def unpadded_text_is_read(given):
    tower, tokens = tiny.make(tiny.siglip)[0].text_model.requires_grad_(False), torch.randint(20, (2, 16))
    wakes, resting = torch.arange(15, -1, -1), torch.randn(1, 2, 16, 32)
    here = Unpadded(wakes, resting).text_vectors(tower, tokens, [3, 9])
    there = Unpadded(wakes, resting.to(DEVICE)).text_vectors(tower.to(DEVICE), tokens.to(DEVICE), [3, 9])
    torch.testing.assert_close(there.cpu(), here)


@check
def a_reward_trains(given):
    corpus = load_corpus(given["ratings"])
    settings = Settings(members=1, hidden_size=4, form_steps=2, epochs=1, negatives=8, verifier_photos=8)
    base = build(corpus, given["backbone"], settings, device=DEVICE, dtype="float32")
    with (
        mock.patch("vqar_reward.fitting.fit_heads._MIN_STEPS", 1),
        mock.patch("vqar_reward.fitting.fit_truth_bonus._STEPS", 2),
    ):
        reward = fit(base, corpus, replace(settings, verifier=given["verifier"]))
    assert reward.device == torch.device(DEVICE) and reward.config.logit_scale > 0


def recipe(name, **changes):
    def run(given):
        shared = {"model_name_or_path": given["blip"], "dataset_name": given["photos"], "max_steps": 2, "bf16": False}
        shared["dataloader_num_workers"] = 0
        shared |= {"output_dir": tempfile.mkdtemp(dir=given["folder"]), "max_completion_length": 4, "eval_photos": 2}
        online = {"reward_name_or_path": given["fast"], "num_generations": 2, "eval_steps": 2} if name != "sft" else {}
        with mock.patch.object(Run, "train", autospec=True, side_effect=Run.train) as train:
            import_module(f"vqar_trainers.{name}").main(
                flags(**shared | online | changes, per_device_train_batch_size=2)
            )
        trainer = train.call_args.args[1]
        assert trainer.model.device == torch.device(DEVICE) and trainer.state.global_step == 2
        assert not trainer.model.use_kernels

    return run


CHECKS |= {name: recipe(name) for name in ("ppo", "best_of_n", "grpo", "sft")}
CHECKS |= {"ppo_with_lora": recipe("ppo", use_peft=True), "rloo": recipe("grpo", algorithm="rloo")}


@check
def a_chat_model_in_bfloat16_trains_on_the_strict_grade(given):
    chosen = {"model_name_or_path": given["verifier"], "reward_name_or_path": given["graded"]}
    recipe("ppo", **chosen, use_peft=True, dtype="bfloat16")(given)


@check
def candidates_are_written(given):
    output = Path(given["folder"], "candidates.jsonl")
    sources = {"dataset_name": given["photos"], "model_name_or_path": given["blip"]}
    candidates.main(flags(**sources, output=output, max_new_tokens=3))
    assert len(output.read_text().splitlines()) >= 4


def waits_of_a_rollout(given, family, photos, length):
    """Eight captions for each photo, none of which is in any cache."""
    model, processor = tiny.make(family)
    args = PPOConfig(given["folder"], temperature=1.5, bf16=False, max_completion_length=length)
    reward = VQARReward.from_pretrained(given["graded"], device=DEVICE, dtype="float32")
    examples = [Example(Photo(tiny.picture(seed)), []) for seed in range(2 * photos)]
    trainer = PPOTrainer(model, reward.as_trl_reward(token_limit=length), args, examples, processor)
    stop = trainer.captioner.stop_tokens[0]
    head = (model.text_decoder if family is tiny.blip else model).get_output_embeddings()
    head.register_forward_hook(
        lambda _, __, logits: logits - 2.0 * (torch.arange(logits.shape[-1], device=DEVICE) == stop)
    )
    for half in (examples[:photos], examples[photos:]):  # The first makes what later ones keep.
        pretend_gpu.WAITS.clear()
        trainer._renew_rollouts([PhotoBatch(half, [None] * photos)])
    assert trainer.rollouts[0].tokens.shape == (8 * photos, length)
    return Counter(pretend_gpu.WAITS)


@check
def a_strict_rollout_makes_the_host_wait_at_most_60_times_whatever_its_size(given):
    for family, length in ((tiny.blip, 32), (tiny.smolvlm, 96)):
        small, large = (waits_of_a_rollout(given, family, photos, length) for photos in (8, 24))
        print(f"{family.__name__}: {small.total()} waits for 64 captions, and {large.total()} for 192.")
        assert 0 < large.total() <= small.total() <= 60, (small, large)


@pytest.fixture(scope="module")
def faults(
    tmp_path_factory, graded_folder, reward_folder, strict_folder, verifier_folder, blip_folder, backbone, other_ratings
):
    import tiny
    from torch.utils import backend_registration

    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("This release of torch cannot have a device written in Python.")
    folder = tmp_path_factory.mktemp("device")
    (folder / "photos").mkdir()
    for seed in range(4):
        tiny.picture(seed).save(folder / "photos" / f"{seed}.png")
        (folder / "photos" / f"{seed}.txt").write_text(tiny.sentence(seed))
    given = {"fast": reward_folder, "strict": strict_folder, "verifier": verifier_folder, "blip": blip_folder}
    given |= {"backbone": backbone, "ratings": other_ratings, "photos": folder / "photos", "folder": folder}
    given["graded"] = graded_folder
    words = [sys.executable, __file__, json.dumps(given, default=str)]
    done = subprocess.run(words, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout[-200:])
    return json.loads((folder / "faults.json").read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_on_a_pretend_gpu(faults, name):
    assert not faults[name], faults[name]


if __name__ == "__main__":  # The device must be there before the libraries look for one.
    from stand_ins import pretend_gpu
    from stand_ins.pretend_gpu import DEVICE

    pretend_gpu.install()

    import tempfile
    from dataclasses import replace
    from importlib import import_module

    import tiny
    import torch
    from conftest import flags

    from vqar_reward import Settings, VQARReward, build, load_corpus
    from vqar_reward.data.images import Photo
    from vqar_reward.data.photo_sets import Example
    from vqar_reward.fitting.stages import fit
    from vqar_reward.frozen.unpadded import Unpadded
    from vqar_trainers import PPOConfig, PPOTrainer, candidates
    from vqar_trainers.core.batches import PhotoBatch
    from vqar_trainers.runs.run import Run

    given, found = json.loads(sys.argv[1]), dict.fromkeys(CHECKS, "")
    for name, function in CHECKS.items():
        try:
            with mock.patch("vqar_trainers.monitor.callback.write_run_report"):
                function(given)
        except BaseException:
            found[name] = traceback.format_exc()[-2500:]
    Path(given["folder"], "faults.json").write_text(json.dumps(found))
