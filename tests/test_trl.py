"""TRL's own trainers, with the reward, the monitor and the BLIP adapter."""

import json

import datasets
import pytest
import tiny
import torch
import trl
from transformers import AutoModelForImageTextToText, AutoProcessor, BlipForConditionalGeneration, BlipProcessor

from vqar_reward.data.images import Photo
from vqar_trainers import blip_trainer, grpo

REENTRANT = ["--activation_checkpointing_kwargs", '{"use_reentrant": true}']


@pytest.mark.parametrize("prefix", ["", "a photo of"])
def test_trl_trains_on_stock_blips_own_log_probs(blip_folder, tmp_path, prefix):
    seen = {}

    def reward(completion_ids, image, **_):
        seen.update(completions=completion_ids, pictures=image)
        return [float(len(ids)) for ids in completion_ids]

    rows = [{"image": tiny.picture(seed), "prompt": [{"role": "user", "content": prefix}]} for seed in range(2)]
    sizes = {"per_device_train_batch_size": 16, "max_completion_length": 20}
    args = trl.GRPOConfig(tmp_path, **sizes, beta=0.1, use_cpu=True, bf16=False, disable_dropout=True)
    stock, processor = tiny.make(tiny.blip)
    model, dataset = BlipForConditionalGeneration.from_pretrained(blip_folder), datasets.Dataset.from_list(rows)
    trainer = blip_trainer(trl.GRPOTrainer, model, processor, reward_funcs=reward, args=args, train_dataset=dataset)
    encoded = []
    trainer.model.train().vision_model.embeddings.register_forward_hook(lambda *call: encoded.append(len(call[2])))
    batch = trainer._generate_and_score_completions([row for _ in range(8) for row in dataset])
    assert set(encoded) == {2}

    prompt = [stock.config.text_config.bos_token_id, *processor.tokenizer.encode(prefix, add_special_tokens=False)]
    assert len({len(ids) for ids in seen["completions"]}) > 1
    for ids, picture, found in zip(seen["completions"], seen["pictures"], batch["ref_per_token_logps"], strict=True):
        pixels = processor(Photo(picture).open(), return_tensors="pt")["pixel_values"]
        policy = stock(pixels, torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        torch.testing.assert_close(found[: len(ids)], policy[range(len(ids)), ids], atol=1e-4, rtol=0)
        assert processor.tokenizer.sep_token_id not in ids[:-1]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        (tiny.blip, []),
        (tiny.blip, ["--use_peft", "--activation_checkpointing", *REENTRANT]),
        (tiny.blip, ["--algorithm", "rloo"]),
        (tiny.smolvlm, ["--use_peft"]),
        (tiny.qwen2_5_vl, []),
        (tiny.qwen3_vl, ["--use_peft"]),
        (tiny.llava_next, ["--use_peft"]),
    ],
)
@pytest.mark.usefixtures("no_run_report")
def test_the_recipe_runs_with_the_monitor(family, flags, reward_folder, other_ratings, photo_folder, tmp_path):
    start, folder = tiny.save(family, tmp_path / "start"), tmp_path / "run"
    for seed, photo in enumerate(sorted(photo_folder.glob("*.png"))):
        tiny.picture(seed).resize((32 + 8 * seed, 32)).save(photo)
    sources = f"--model_name_or_path {start} --reward_name_or_path {reward_folder} --dataset_name {photo_folder}"
    sizes = "--max_steps 3 --per_device_train_batch_size 4 --num_generations 2 --max_completion_length 6"
    outputs = f"--heldout_ratings {other_ratings} --output_dir {folder} --logging_steps 1"
    grpo.main([*f"{sources} {sizes} {outputs} --learning_rate 0.01".split(), *flags])

    log = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in log] == [0, 1, 2, 3]
    assert all({"reward", "rewards/vqar/mean", "eval_reward", "heldout/spearman"} <= set(row) for row in log[1:])
    assert log[1]["kl"] == pytest.approx(0, abs=0.02) and 1e-5 < abs(log[3]["kl"]) < 100
    if family is tiny.blip:
        model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
        assert (type(model), type(processor)) == (BlipForConditionalGeneration, BlipProcessor)
        written = model.generate(**processor(tiny.picture(0), return_tensors="pt"), max_new_tokens=3)
        assert written[0, 0] == tiny.make(family)[0].config.text_config.bos_token_id


@pytest.mark.usefixtures("no_run_report")
def test_grpo_learns_the_recipes_reward(blip_folder, reward_folder, photo_folder, tmp_path):
    sources = f"--model_name_or_path {blip_folder} --reward_name_or_path {reward_folder} --dataset_name {photo_folder}"
    sizes = "--max_steps 48 --per_device_train_batch_size 32 --max_completion_length 6 --logging_steps 6"
    rates = "--learning_rate 3e-3 --lr_scheduler_type constant --temperature 1 --beta 0"
    rates += " --detail_weight 0 --repetition_weight 0 --eval_steps 48"
    grpo.main(f"{sources} {sizes} {rates} --output_dir {tmp_path / 'run'} --save_strategy no".split())
    log = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert log[-1]["rewards/vqar/mean"] > log[1]["rewards/vqar/mean"] + 0.5
