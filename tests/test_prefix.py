"""A published BLIP gets the prefix that it was trained behind, and a tuned one the prefix that it was tuned with."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from conftest import flags
from transformers import AutoModelForImageTextToText, AutoProcessor

from vqar_reward import InputError
from vqar_reward.captioning import generation, prompts
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.data.images import Photo
from vqar_trainers import candidates, grpo, sft
from vqar_trainers.captioners import adapt
from vqar_trainers.runs.arguments import ModelArguments
from vqar_trainers.runs.inputs import captioner_name

PREFIX, PHOTOS = "a photo of", [Photo(tiny.picture(seed)) for seed in range(4)]


@pytest.fixture(autouse=True)
def published(monkeypatch):
    """The tiny BLIP passes for a published one, with a prefix that its tokenizer knows."""
    text = tiny.make(tiny.blip)[0].config.text_config
    monkeypatch.setattr(prompts, "_PUBLISHED_BLIP", (text.vocab_size, text.bos_token_id))
    monkeypatch.setattr(prompts, "BLIP_PREFIX", PREFIX)
    monkeypatch.setattr(generation, "_USUAL_PREFIXES", (PREFIX,))


def prompt_of(folder):
    return prompts.prompt_for(*load_captioner(str(folder)), None)


def stock(model, processor, prefix, **options):
    inputs = processor([photo.open() for photo in PHOTOS], [prefix] * len(PHOTOS), return_tensors="pt")
    return model.generate(**inputs, max_new_tokens=5, **options), inputs.input_ids.shape[1] - 1


@pytest.mark.parametrize(("prompt", "prefix"), [(None, PREFIX), ("", ""), ("there is", "there is")])
def test_best_captions_writes_behind_the_prefix_and_leaves_it_out(reward, prompt, prefix):
    model, processor = tiny.make(tiny.blip)
    tokens, start = stock(model, processor, prefix)
    choices = reward.best_captions(model, processor, PHOTOS, 1, prompt=prompt, max_new_tokens=5)
    assert [choice["caption"] for choice in choices] == generation.decode(processor, tokens[:, start:])


def test_a_blip_of_another_make_gets_none(monkeypatch):
    assert adapt(*tiny.make(tiny.blip)).prompt == PREFIX
    monkeypatch.undo()
    assert adapt(*tiny.make(tiny.blip)).prompt == ""


@pytest.mark.parametrize(("prefix", "prompt"), [(PREFIX, None), ("There is", "There is")])
def test_rerank_takes_the_prefix_off_tokens_and_texts(reward, prefix, prompt):
    model, processor = tiny.make(tiny.blip)
    tokens, start = stock(model, processor, prefix)
    for generated in (tokens, generation.decode(processor, tokens)):
        choices = reward.rerank(PHOTOS, generated, processor, prompt=prompt)
        assert [choice["caption"] for choice in choices] == generation.decode(processor, tokens[:, start:])


@pytest.mark.parametrize(("texts", "prompt"), [(["a photo of a dog", "a cat"], None), (["a photo of a dog"], "")])
def test_rerank_leaves_a_captions_own_words(reward, texts, prompt):
    (choice,) = reward.rerank(PHOTOS[0], texts, prompt=prompt)
    assert {row["caption"] for row in choice["candidates"]} == set(texts)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (tiny.blip, {}),
        (tiny.blip, {"use_peft": True, "prompt": "there is"}),
        (tiny.blip, {"prompt": ""}),
        (tiny.smolvlm, {"use_peft": True, "prompt": "a dog"}),
    ],
)
def test_the_cards_snippet_gives_the_trainers_caption(run, family, changes, tmp_path, monkeypatch, capsys):
    start = tiny.save(family, tmp_path / "start")
    model = AutoModelForImageTextToText.from_pretrained(start)
    special = AutoProcessor.from_pretrained(start).tokenizer.all_special_ids
    with torch.no_grad():  # Like a real model, and unlike a random one, it has no wish to write special tokens.
        getattr(model, "text_decoder", model).get_output_embeddings().weight[[*special, -1]] = 0
    model.save_pretrained(start)
    folder = run(model_name_or_path=start, learning_rate=0.003, bf16=False, **changes)
    assert prompt_of(folder) == changes.get("prompt", PREFIX)

    snippet = "".join(re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL))
    monkeypatch.chdir(tmp_path)
    for row in map(json.loads, (folder / "samples.jsonl").read_text().splitlines()[-3:]):
        shutil.copy(row["image"], "photo.jpg")
        capsys.readouterr()
        exec(snippet.replace("this/folder-or-repo", str(folder)), {})
        assert capsys.readouterr().out.strip() == row["caption"] != ""


@pytest.mark.usefixtures("no_run_report")
def test_the_other_recipes_use_and_keep_it(run_settings, blip_folder, photo_folder, tmp_path, monkeypatch):
    shared = {"model_name_or_path": blip_folder, "dataset_name": photo_folder}
    sft.main(flags(**shared, output_dir=tmp_path / "sft", max_steps=1))
    grpo.main(flags(**run_settings | {"per_device_train_batch_size": 3, "max_steps": 1}))
    candidates.main(flags(**shared, output=tmp_path / "with.jsonl"))
    candidates.main(flags(**shared, output=tmp_path / "named.jsonl", prompt=PREFIX))
    candidates.main(flags(**shared, output=tmp_path / "without.jsonl", prompt=""))
    with_it, named, without = ((tmp_path / f"{name}.jsonl").read_text() for name in ("with", "named", "without"))
    assert with_it == named != without
    monkeypatch.undo()
    assert prompt_of(tmp_path / "sft") == prompt_of(tmp_path / "run") == PREFIX


def test_a_run_resumes_with_the_prefix_that_it_began_with(run, capsys):
    whole = (run(prompt="there is", save_steps=2, bf16=False) / "metrics.jsonl").read_text().splitlines()[-1]
    folder = run(prompt="there is", max_steps=2, overwrite_output_dir=True, bf16=False)
    with pytest.raises(SystemExit):
        run(resume_from_checkpoint="latest", prompt="")
    assert "began with the prompt 'there is'" in capsys.readouterr().err
    resumed = (run(resume_from_checkpoint="latest", bf16=False) / "metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(resumed)["kl"] == pytest.approx(json.loads(whole)["kl"], abs=1e-3)
    assert prompt_of(folder) == "there is"


def test_what_a_release_tuned_had_no_prefix(run, blip_folder):
    folder = run(prompt="", max_steps=2)
    for config in folder.rglob("tokenizer_config.json"):
        config.write_text(
            json.dumps({k: v for k, v in json.loads(config.read_text()).items() if k != "caption_prompt"})
        )
    assert prompt_of(folder) == ""
    assert prompt_of(run(resume_from_checkpoint="latest")) == ""


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_run_that_names_no_model_resumes_with_the_one_it_had(use_peft, run, blip_folder):
    checkpoint = run(use_peft=use_peft, max_steps=1) / "checkpoint-1"
    assert captioner_name(ModelArguments(), str(checkpoint)) == str(blip_folder)


def test_a_checkpoint_that_records_no_start_asks_for_it():
    with pytest.raises(InputError, match="Pass --model_name_or_path"):
        captioner_name(ModelArguments(), str(Path(__file__).with_name("released") / "checkpoint-1"))
