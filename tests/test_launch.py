"""What a user asks of `accelerate launch` or of a recipe is what the run gets."""

import joblib
import pytest
import tiny
import torch
from conftest import flags
from transformers import AutoModelForImageTextToText, TrainingArguments

from vqar_trainers import PPOConfig, PPOTrainer, grpo, load_photo_set, sft
from vqar_trainers.core import launch
from vqar_trainers.runs.run import Run


@pytest.mark.parametrize(("is_launched", "flag", "expected"), [(True, None, "all"), (True, 1, 1), (False, None, None)])
def test_a_lone_cpu_process_gets_its_cores_unless_the_user_chose(monkeypatch, tmp_path, is_launched, flag, expected):
    asked, args = [], TrainingArguments(tmp_path, use_cpu=True)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    monkeypatch.setattr(joblib, "cpu_count", lambda **_: "all")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    if is_launched:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    launch.set_threads(args, flag)
    assert asked == [expected] * bool(expected)


@pytest.mark.parametrize(
    ("launched", "flags", "expected"),
    [
        ("no", {}, "bf16"),
        ("no", {"bf16": False}, "no"),
        ("fp16", {}, "fp16"),
        ("bf16", {"bf16": False}, "no"),
        ("bf16", {"fp16": True}, "fp16"),
        ("fp16", {"bf16": True}, "bf16"),
    ],
)
def test_precision_on_hardware_with_bfloat16(monkeypatch, tmp_path, launched, flags, expected):
    monkeypatch.setattr(launch, "fast_dtype", lambda _: torch.bfloat16)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched)
    args = PPOConfig(tmp_path, use_cpu=True, **flags)
    assert (args.mixed_precision, args.bf16, args.fp16) == (expected, expected == "bf16", expected == "fp16")


@pytest.fixture
def grpo_trainer(run_settings, monkeypatch):
    def build(**changes):
        built = []
        monkeypatch.setattr(Run, "train", lambda _, trainer, photos: built.append(trainer))
        grpo.main(flags(**run_settings | {"per_device_train_batch_size": 6} | changes))
        return built[0]

    return build


def test_grpo_takes_fp16_and_rloo_its_own_flags(grpo_trainer, monkeypatch):
    monkeypatch.setattr(launch, "fast_dtype", lambda _: torch.bfloat16)
    assert grpo_trainer(fp16=True).args.mixed_precision == "fp16"
    assert grpo_trainer(algorithm="rloo", normalize_advantages=True).args.normalize_advantages


def test_grpos_reference_is_loaded_as_its_policy_is(grpo_trainer):
    trainer = grpo_trainer(model_revision="v2")
    assert trainer.args.model_init_kwargs["revision"] == "v2"
    assert not trainer.model.use_kernels and not trainer.ref_model.use_kernels


@pytest.mark.parametrize("recipe", ["ppo", "sft"])
@pytest.mark.parametrize("family", [tiny.blip2, *tiny.GENERAL])
def test_a_tuned_model_loads_in_plain_transformers_with_its_special_tokens(family, recipe, run, photo_folder, tmp_path):
    start, folder = tiny.save(family, tmp_path / "start"), tmp_path / "run"
    if recipe == "ppo":
        run(model_name_or_path=start, max_steps=1, eval_photos=1, temperature=1.5)  # so that the samples differ
    else:
        sft.main(flags(model_name_or_path=start, dataset_name=photo_folder, output_dir=folder, max_steps=2))
    before, after = (AutoModelForImageTextToText.from_pretrained(name) for name in (start, folder))
    assert any(not old.equal(new) for old, new in zip(before.parameters(), after.parameters(), strict=True))
    for holder in (lambda model: model.config.get_text_config(), lambda model: model.generation_config):
        assert holder(after).eos_token_id == holder(before).eos_token_id


@pytest.mark.parametrize("family", tiny.QWEN)
def test_qwen_starts_at_zero_kl_and_is_saved_for_plain_transformers(family, photo_folder, tmp_path):
    def is_long(completions, **_):
        return list(map(len, completions))

    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 6, "max_steps": 3}
    args = PPOConfig(tmp_path, learning_rate=1e-3, logging_steps=1, use_cpu=True, save_strategy="no", **sizes)
    model, processor = tiny.make(family)
    trainer = PPOTrainer(model, is_long, args, load_photo_set(photo_folder), processor)
    trainer.train()
    first, *_, last = (entry["kl"] for entry in trainer.state.log_history if "kl" in entry)
    assert abs(first) < 0.02 and 1e-5 < abs(last) < 100
    model.save_pretrained(tmp_path / "saved")
    saved = AutoModelForImageTextToText.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), model.state_dict())
