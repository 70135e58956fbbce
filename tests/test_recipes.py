"""The PPO and supervised programs, from flags to saved files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import layouts
import pytest
import tiny
import torch
import yaml
from conftest import flags
from peft import PeftModel
from safetensors.torch import load_file
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from vqar_reward import load_ratings
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.stats import metrics
from vqar_trainers import RewardMonitor, sft
from vqar_trainers.runs import inputs
from vqar_trainers.runs.arguments import DataArguments
from vqar_trainers.runs.build_blip import build_blip
from vqar_trainers.runs.dry_run import peak_bytes
from vqar_trainers.runs.inputs import load_photos

RECIPES = Path(__file__).parents[1] / "recipes"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def stock_caption(model, folder):
    processor = AutoProcessor.from_pretrained(folder)
    return processor.decode(model.generate(**processor(tiny.picture(0), return_tensors="pt"), max_new_tokens=8)[0])


def test_a_run_leaves_a_stock_captioner_metrics_and_a_report(run_with_report, reward, other_ratings, blip_folder):
    folder = run_with_report(heldout_ratings=other_ratings)
    log, rated = lines(folder / "metrics.jsonl"), load_ratings(other_ratings)
    assert [row["step"] for row in log] == [0, 1, 2, 3, 4]
    assert all({"reward", "kl", "entropy", "clip_fraction", "caption_length"} <= set(row) for row in log[1:])
    expected = metrics.agreement(reward.score(rated.image, rated.caption), rated.rating.to_numpy())
    for row in log[::2]:
        assert "eval_reward" in row and "eval_cider" in row
        for name in ("spearman", "ece", "brier"):
            assert row[f"heldout/{name}"] == pytest.approx(expected[name], abs=0.02)
    page = (folder / "report.html").read_text()
    assert "Chart: Calibration" in page and "Before, score" in page

    tuned, start = (AutoModelForImageTextToText.from_pretrained(source) for source in (folder, blip_folder))
    assert stock_caption(tuned, folder)
    changed = {name for name, weight in tuned.state_dict().items() if not weight.equal(start.state_dict()[name])}
    assert {name.split(".")[0] for name in changed} == {"text_decoder"}


@pytest.mark.parametrize("family", tiny.CAPTIONERS[1:])
@pytest.mark.parametrize("use_peft", [False, True])
def test_every_family_trains_from_a_folder(run, tmp_path, family, use_peft):
    log = lines(run(model_name_or_path=tiny.save(family, tmp_path / "start"), use_peft=use_peft) / "metrics.jsonl")
    assert log[1]["kl"] == pytest.approx(0, abs=0.02) and 1e-5 < abs(log[3]["kl"]) < 100


@pytest.mark.parametrize("family", [*tiny.FAST_PATHS, tiny.florence2])
def test_checkpointing_leaves_loras_gradient_as_it_is(run, tmp_path, family):
    shared = {"model_name_or_path": tiny.save(family, tmp_path / "start"), "use_peft": True, "bf16": False}

    def gradient_norm(**changes):
        folder = run(**shared, **changes, max_steps=1, temperature=1.5, eval_photos=1, overwrite_output_dir=True)
        return lines(folder / "metrics.jsonl")[1]["grad_norm"]

    plain = gradient_norm()
    for options in ({"use_reentrant": False}, {"use_reentrant": True}):
        found = gradient_norm(activation_checkpointing=True, activation_checkpointing_kwargs=json.dumps(options))
        assert found == pytest.approx(plain, rel=1e-3) and plain > 0


def test_the_vision_encoder_trains_on_request(run, blip_folder):
    tuned, start = (load_file(f / "model.safetensors") for f in (run(freeze_vision_encoder=False), blip_folder))
    changed = {name.split(".")[0] for name, weight in tuned.items() if not weight.equal(start[name])}
    assert changed == {"text_decoder", "vision_model"}


def test_a_run_past_its_minutes_stops_and_can_be_resumed(run):
    folder = run(max_minutes=0, max_steps=50)
    assert lines(folder / "metrics.jsonl")[-1]["step"] == 1 and (folder / "model.safetensors").exists()
    assert lines(run(max_steps=3, resume_from_checkpoint="latest") / "metrics.jsonl")[-1]["step"] == 3


@pytest.mark.parametrize("keep_best", [True, False])
def test_the_best_captioner_is_kept_unless_that_is_declined(run, photo_folder, keep_best):
    for seed in range(300, 352):  # A quarter of the photos are unseen, and best/ needs 16.
        tiny.picture(seed).save(photo_folder / f"{seed}.png")
        (photo_folder / f"{seed}.txt").write_text(tiny.sentence(seed))
    assert (run(keep_best=keep_best, max_steps=1) / "best" / "model.safetensors").exists() == keep_best


@pytest.mark.parametrize("config", sorted(RECIPES.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_config_runs(run, config, strict_folder, photo_folder, other_ratings, tmp_path):
    images = [{"id": at, "file_name": photo.name} for at, photo in enumerate(photo_folder.glob("*.png"))]
    (tmp_path / "objects.json").write_text(json.dumps({"images": images, "categories": [], "annotations": []}))
    files = {"instances": tmp_path / "objects.json", "heldout_ratings": other_ratings, "feature_cache": tmp_path / "f"}
    folder = run(
        config=config, **files, reward_name_or_path=strict_folder, max_steps=2, learning_rate=None, num_generations=None
    )
    used, written = torch.load(folder / "training_args.bin", weights_only=False), yaml.safe_load(config.read_text())
    assert (used.learning_rate, used.num_generations) == (
        written.get("learning_rate", 1e-3 if written.get("use_peft", True) else 5e-6),
        written.get("num_generations", 8),
    )
    assert lines(folder / "metrics.jsonl")[-1]["step"] == 2


def test_peft_loads_a_lora_run(run, blip_folder, capsys):
    folder = run(use_peft=True)
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(blip_folder), folder)
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    assert stock_caption(model, folder) == stock_caption(load_captioner(str(folder))[0], folder)
    assert "rho and calibration are not tracked" in capsys.readouterr().err
    assert not any("heldout/spearman" in row for row in lines(folder / "metrics.jsonl"))


@pytest.mark.parametrize("changes", [{"target_kl": 0.01}, {"use_peft": True, "gradient_accumulation_steps": 2}])
@pytest.mark.parametrize("stop", [2, 3])
def test_a_resumed_run_equals_an_uninterrupted_one(run, tmp_path, changes, stop):
    # A frozen encoder's last bit depends on its batch, which is whatever is not cached yet, and Adam makes a whole step
    # of any difference in a gradient that should be zero. With one cache, both runs get the same rewards to the bit.
    changes = changes | {"max_steps": 8, "save_steps": 1, "save_total_limit": 9, "feature_cache": tmp_path / "features"}
    whole = run(**changes)
    killed = Path(shutil.copytree(whole, tmp_path / "killed"))
    for step in range(stop + 1, 9):
        (killed / f"checkpoint-{step}" / "trainer_state.json").write_text("{")
    (tmp_path / "resume.yaml").write_text("resume_from_checkpoint: latest")
    run(**changes, output_dir=killed, config=tmp_path / "resume.yaml")

    weights = [load_file(next(folder.glob("*.safetensors"))) for folder in (whole, killed)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    first, second = (
        [r.get(k, 0) for r in lines(f / "metrics.jsonl") for k in ("step", "reward")] for f in (whole, killed)
    )
    assert first == pytest.approx(second, abs=1e-4)


def test_resuming_a_finished_run_takes_no_further_step(run):
    folder = run(max_steps=3)
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    run(max_steps=3, resume_from_checkpoint="latest")
    torch.testing.assert_close(load_file(folder / "model.safetensors"), weights, atol=0, rtol=0)


def test_a_resume_that_cannot_work_is_refused(run, strict_folder, photo_folder, tmp_path, capsys):
    folder = run(save_steps=2)
    other_photos = shutil.copytree(photo_folder, tmp_path / "others")
    for seed, path in enumerate(other_photos.glob("*.png")):
        tiny.picture(seed).save(path)
    cases = {
        "checkpoint-4 is later": {"resume_from_checkpoint": folder / "checkpoint-2"},
        "another --use_peft": {"use_peft": True},
        "same number of processes": {"per_device_train_batch_size": 3},
        "--learning_rate 0.001, not 0.01": {"learning_rate": 0.01},
        "--detail_weight 0.0, not 2.0": {"detail_weight": 2},
        "another reward": {"reward_name_or_path": strict_folder},
        "other photos": {"dataset_name": other_photos},
    }
    for message, changes in cases.items():
        with pytest.raises(SystemExit):
            run(**{"max_steps": 6, "resume_from_checkpoint": "latest"} | changes)
        assert message in capsys.readouterr().err


def test_a_full_disk_during_a_checkpoint_is_one_line_and_the_run_resumes(run, capsys):
    run(max_steps=2)
    full = RuntimeError("PytorchStreamWriter failed writing file data/0: file write failed")
    with mock.patch("torch.save", side_effect=full), pytest.raises(SystemExit):
        run(resume_from_checkpoint="latest")
    assert "MB free" in capsys.readouterr().err.splitlines()[-1]
    assert lines(run(resume_from_checkpoint="latest") / "metrics.jsonl")[-1]["step"] == 4


def test_a_run_goes_on_from_an_adapter_and_keeps_its_base_as_the_reference(run, blip_folder, tmp_path):
    first = run(use_peft=True, learning_rate=0.02)
    second = run(model_name_or_path=first, output_dir=tmp_path / "second", learning_rate=1e-9, max_steps=1)
    weights = (load_file(folder / "adapter_model.safetensors") for folder in (first, second))
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)
    assert abs(lines(second / "metrics.jsonl")[1]["kl"]) > 1e-3
    assert json.loads((second / "adapter_config.json").read_text())["base_model_name_or_path"] == str(blip_folder)


def test_a_file_that_is_cut_short_is_left_out_on_request(photo_folder):
    damaged = photo_folder / "200.png"
    damaged.write_bytes(damaged.read_bytes()[:-40])
    photos, unseen = load_photos(DataArguments(str(photo_folder), skip_unreadable=True))
    assert len(photos) + len(unseen) == 11


def test_a_gpus_peak_memory_is_its_own_counter():
    with mock.patch("torch.cuda.max_memory_allocated", lambda device: 100 + device.index):
        assert peak_bytes(torch.device("cuda:3")) == 103


def test_a_dry_run_reports_the_cost_and_touches_nothing(run_with_report, capsys):
    run = run_with_report
    folder = run()
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    run(dry_run=True, overwrite_output_dir=True, max_steps=1000, save_steps=1, gradient_accumulation_steps=2)
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
    said = capsys.readouterr().err
    assert "Global batch: 4 photos, 12 captions" in said and "GiB on cpu" in said and "hours for 1000 steps" in said


@pytest.mark.parametrize("use_peft", [False, True])
def test_the_model_cards_example_loads_the_captioner(run, use_peft):
    folder = run(use_peft=use_peft)
    card, names = (folder / "README.md").read_text(), {}
    exec(card.split("```")[1].removeprefix("python").replace("this/folder-or-repo", str(folder)), names)
    assert isinstance(names["model"], PeftModel) == use_peft and stock_caption(names["model"], folder)
    assert f"| {lines(folder / 'metrics.jsonl')[-1]['eval_reward']:.3f} |" in card


@pytest.mark.parametrize("layout", ["a row for each caption", "copies under other names"])
def test_unseen_photos_are_not_trained_on(photo_folder, tmp_path, layout):
    for photo in sorted(photo_folder.glob("*.png")):
        shutil.copy(photo, photo_folder / f"copy-{photo.name}")
    if layout == "a row for each caption":
        photo_folder = layouts.as_hub_dataset(photo_folder, [(p.name, p.stem) for p in photo_folder.glob("*.png")])
    photos, unseen = load_photos(DataArguments(str(photo_folder)))
    trained_on, kept_out = ({example.photo.key for example in part} for part in (photos, unseen))
    assert kept_out and not trained_on & kept_out and len(trained_on | kept_out) == 12
    assert layout.startswith("copies") or {len(example.captions) for example in unseen} == {2}


def test_a_chat_model_is_tuned_on_tiles_on_request(run, tmp_path):
    start = tiny.save(tiny.smolvlm, tmp_path / "start")
    for tiled in (False, True):
        folder = run(model_name_or_path=start, image_splitting=tiled, output_dir=tmp_path / str(tiled), max_steps=1)
        assert AutoProcessor.from_pretrained(folder).image_processor.do_image_splitting == tiled
        assert lines(folder / "metrics.jsonl")[1]["kl"] == pytest.approx(0, abs=0.02)


def test_a_run_is_never_overwritten_unasked(run, capsys):
    folder = run(max_steps=2)
    (folder / "notes.txt").write_text("mine")
    before = (folder / "model.safetensors").read_bytes()
    for changes in ({}, {"overwrite_output_dir": True, "model_name_or_path": folder.parent}):
        with pytest.raises(SystemExit):
            run(**changes)
    assert "already holds a run" in capsys.readouterr().err
    assert (folder / "model.safetensors").read_bytes() == before

    run(overwrite_output_dir=True)
    assert (folder / "model.safetensors").read_bytes() != before
    assert (folder / "notes.txt").exists() and not (folder / "checkpoint-2").exists()


def test_bad_input_stops_the_run_with_one_line(run, tmp_path, photo_folder, backbone, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "missing.csv").write_text("image,caption\nabsent.jpg,a dog\n")
    (tmp_path / "typo.yaml").write_text("betta: 0.1")
    broken = shutil.copytree(photo_folder, tmp_path / "broken")
    (broken / "200.png").write_text("not a photo")
    cases = {
        "holds no photos": {"dataset_name": tmp_path / "empty"},
        "absent.jpg does not exist": {"dataset_name": tmp_path / "missing.csv"},
        "200.png is not an image": {"dataset_name": broken},
        "'siglip' models are not supported": {"model_name_or_path": backbone},
        "no table at": {"heldout_ratings": tmp_path / "absent.csv"},
        "Leave out --eval_strategy": {"eval_strategy": "steps"},
        "must be at least 1": {"per_device_train_batch_size": 0},
        "--lora_target_modules": {"use_peft": True, "lora_target_modules": "nothing"},
        "'betta', which is not a setting": {"config": tmp_path / "typo.yaml"},
    }
    for message, changes in cases.items():
        with pytest.raises(SystemExit):
            run(**changes)
        assert message in capsys.readouterr().err.splitlines()[-1]
        assert not list(tmp_path.glob("run/*"))


def test_a_hub_that_cannot_be_reached_is_named(run_settings):
    words = [sys.executable, RECIPES / "ppo_blip.py", *flags(**run_settings | {"model_name_or_path": "some/model"})]
    result = subprocess.run(words, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Cannot load the captioner 'some/model'" in result.stderr


def test_the_demo_opens_with_its_captions_and_says_what_it_cannot_show(run_with_report, blip_folder, monkeypatch):
    monkeypatch.setattr(inputs, "DEFAULT_CAPTIONER", str(blip_folder))
    folder = run_with_report(dataset_name=None, model_name_or_path=None)
    page = (folder / "report.html").read_text()
    order = [
        "This is the demo",
        "model-labelled",
        "of the 12 photos below",
        "It cannot show",
        "motorcycle_left.png",
        "astronaut.png",
        "<table",
    ]
    order += ["still be trusted?", "This run cannot tell"]
    assert sorted(order, key=page.index) == order
    assert "too few to tell" not in page and "not available" not in page
    assert "heldout/ece" in lines(folder / "metrics.jsonl")[-1]


def test_the_monitor_attaches_to_a_plain_trainer_and_reaches_its_loggers(reward, other_ratings, tmp_path):
    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            received.extend(state.global_step for name in logs if name in ("heldout/spearman", "eval_reward"))

    received, (model, processor) = [], tiny.make(tiny.blip)
    row = {name: value[0] for name, value in processor(tiny.picture(0), "a dog", return_tensors="pt").items()}
    args = TrainingArguments(tmp_path, max_steps=4, save_strategy="no", use_cpu=True, remove_unused_columns=False)
    rows = [row | {"labels": row["input_ids"]}]
    trainer = Trainer(model, args, None, rows, processing_class=processor, callbacks=[Logger()])
    RewardMonitor(reward, other_ratings, [tiny.picture(1)], every=2).attach(trainer)
    trainer.train()
    assert received == [0, 0, 2, 2, 4, 4]
    assert (tmp_path / "report.html").exists()


@pytest.fixture
def parts(tmp_path):
    return str(tiny.save(tiny.vit, tmp_path / "vit")), str(tiny.save(tiny.bert, tmp_path / "bert"))


def test_a_built_blip_sees_as_its_vit_does(parts):
    model, processor = build_blip(*parts, 1, ["a dog"])
    pixels = processor(tiny.picture(0), return_tensors="pt")["pixel_values"]
    expected = tiny.make(tiny.vit)[0].vit(pixels).last_hidden_state
    torch.testing.assert_close(model.eval().vision_model(pixels).last_hidden_state, expected, atol=1e-4, rtol=0)
    assert "dog" in processor.tokenizer.vocab and "unused" not in processor.tokenizer.vocab


def test_the_supervised_stage_builds_a_blip_that_writes_its_captions(parts, photo_folder, tmp_path):
    for path in photo_folder.glob("*.txt"):
        path.write_text("A red dog runs .")
    built = {"vision_encoder": parts[0], "text_decoder": parts[1], "decoder_layers": 1}
    folder = tmp_path / "sft"
    sft.main(flags(**built, dataset_name=photo_folder, output_dir=folder, learning_rate=1e-2, max_steps=50))
    assert stock_caption(AutoModelForImageTextToText.from_pretrained(folder), folder) == "[CLS] a red dog runs. [SEP]"
