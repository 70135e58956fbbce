"""`compare` on captioners: what a run records, and that no captioner is called better by its own reward."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from conftest import flags
from PIL import Image
from test_check import captions_file, metrics_in
from test_choosing import Oracle
from test_outputs import hub  # noqa: F401
from test_pages import RIGHTMOST_CELL, answer_in, text_of
from typer.testing import CliRunner

from vqar_reward import InputError, load_reward
from vqar_reward.captioning.greedy import caption_photos
from vqar_reward.captioning.reward_parts import reward_parts
from vqar_reward.captioning.tuning import FILE_NAME, Tuning, tuning_of
from vqar_reward.cli import app
from vqar_reward.data.images import Photo
from vqar_reward.data.store import Store
from vqar_trainers import grpo, sft

STRICT = (
    "the grade of the strict reward, on google/siglip2-base-patch16-224 at 75de2d5 in float32 and "
    "HuggingFaceTB/SmolVLM-500M-Instruct at 753c175 in bfloat16"
)
STRICT_PARTS = {"siglip2-base-patch16-224", "smolvlm-500m-instruct"}


def keys_in(folder):
    return {Photo(path).key for path in folder.glob("*.png")}


def pictures(folder, seeds):
    folder.mkdir(exist_ok=True)
    for seed in seeds:
        tiny.picture(seed).save(folder / f"{seed}.png")
    return folder


def tuned_copy(model, folder, **tuning):
    Tuning(**tuning).save(shutil.copytree(model, folder))
    return folder


def parts_of(scorer):
    return reward_parts(scorer.description, scorer.fingerprint)


@pytest.mark.parametrize(
    ("description", "parts"),
    [
        (STRICT, STRICT_PARTS),
        (f"{STRICT}, on a server", STRICT_PARTS),
        ("the cosine of google/siglip2-base-patch16-224 at 75de2d5 in float32", {"siglip2-base-patch16-224"}),
        ("mine without its form critic, on /models/big/ in float16, with unpadded text", {"big"}),
        ("the tally of Qwen/Qwen3-VL-8B-Instruct, asked about each claim on a server", {"qwen3-vl-8b-instruct"}),
    ],
)
def test_a_rewards_parts_are_its_pretrained_models(description, parts):
    assert reward_parts(description) == parts


def test_a_reward_shares_parts_with_its_kin_and_with_a_renamed_backbone(reward, strict, backbone, tmp_path):
    reward.config.backbone = str(shutil.copytree(backbone, tmp_path / "renamed"))
    reward.config.logit_bias += 1
    for scorer in (reward, reward.baseline(), strict, strict.by_claims(2)):
        assert parts_of(scorer) & parts_of(strict.baseline())
    assert not parts_of(Oracle()) & parts_of(strict)


@pytest.mark.usefixtures("no_run_report")
def test_every_saved_captioner_records_the_photos_met_until_then(run, reward, photo_folder, hub):  # noqa: F811
    folder = run(save_steps=2, prompt="a photo of", push_to_hub=True)
    early, last = tuning_of(str(folder / "checkpoint-2")), tuning_of(str(folder))
    assert (len(early.photos), len(last.photos)) == (2, 4) and early.photos < last.photos < keys_in(photo_folder)
    assert (last.prompt, last.max_new_tokens, last.reward_parts) == ("a photo of", 6, parts_of(reward))
    assert tuning_of(str(hub / "main")) == last
    assert not any(mark in (hub / "main" / FILE_NAME).read_text() for mark in ("/", ".png"))
    resumed = run(
        resume_from_checkpoint=folder / "checkpoint-2", prompt="a photo of", output_dir=folder.with_name("resumed")
    )
    assert tuning_of(str(resumed)) == last


@pytest.mark.usefixtures("no_run_report")
@pytest.mark.parametrize("recipe", [grpo, sft])
def test_the_other_recipes_record_their_photos(recipe, run_settings, photo_folder):
    for path in photo_folder.glob("*.png"):  # A loader decodes a photo of this size at a fraction of it.
        Image.open(path).resize((600, 600)).save(path)
    changes = {"max_steps": 2, "per_device_train_batch_size": 3, "dataloader_num_workers": 1}
    if recipe is sft:
        changes |= {"reward_name_or_path": None, "num_generations": None}
    recipe.main(flags(**run_settings | changes))
    tuning = tuning_of(str(run_settings["output_dir"]))
    assert len(tuning.photos) == {grpo: 2, sft: 6}[recipe] and tuning.photos < keys_in(photo_folder)
    assert bool(tuning.reward_parts) == (recipe is grpo)


def test_runs_are_compared_on_photos_that_no_run_before_them_met(run, command, blip_folder, reward_folder, tmp_path):
    first = run(use_peft=True, max_steps=2, prompt="a photo of")
    others = pictures(tmp_path / "others", range(300, 304))
    second = run(model_name_or_path=first, dataset_name=others, max_steps=2, output_dir=tmp_path / "second")
    trained_on = tuning_of(str(second)).photos
    assert len(trained_on) == 4 and tuning_of(str(first)).photos < trained_on
    shutil.rmtree(first)
    mixed = pictures(tmp_path / "mixed", [])
    for number, path in enumerate([*(tmp_path / "photos").glob("*.png"), *others.iterdir(), *others.iterdir()]):
        shutil.copy(path, mixed / f"renamed-{number}.png")

    names = blip_folder, second, second / "checkpoint-2"
    said = command("compare", *names, "--photos", mixed, "--model", reward_folder, "--output", tmp_path / "out").output
    results = metrics_in(tmp_path / "out")
    written = pd.read_json(tmp_path / "out" / "captions" / "2-second.jsonl", lines=True)
    assert sorted(Photo(image).key for image in written.image) == sorted(keys_in(mixed) - trained_on)
    assert "leaves out 4 photos that a captioner trained on" in said
    assert [origin["flattered"] for origin in results["origins"].values()] == ["no", "yes", "yes"]
    decoding = {"prompt": "a photo of", "max_new_tokens": 6, "image_splitting": False}
    assert list(results["decoding"].values()) == [decoding] * 3
    assert "second was tuned on this reward" in said and "second beats" not in said


def test_an_untuned_captioner_gets_the_prompt_of_a_tuned_one_of_its_kind(blip_folder, verifier_folder):
    paragraphs = Tuning(prompt="a red dog", max_new_tokens=3)
    tunings = {str(blip_folder): None, str(verifier_folder): None, f"{verifier_folder}/": paragraphs}

    def decodings(**options):
        written = caption_photos(tunings, [Photo(tiny.picture(0))], dtype="float32", **options)
        by_name = {name: decoding[:2] for name, decoding, _ in written}
        return [by_name[name] for name in tunings]

    assert decodings() == [("", 3), ("a red dog", 3), ("a red dog", 3)]
    assert decodings(prompt="a", max_new_tokens=2) == [("a", 2)] * 3


@pytest.fixture
def duel(command, reward, reward_folder, blip_folder, photo_folder, tmp_path, monkeypatch):
    """Each captioner writes the given captions. The second was tuned on the reward."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(blip_folder, "start")

    def run(first, second, **tuning):
        tuned_copy(blip_folder, Path("my run"), **{"reward_parts": parts_of(reward)} | tuning)

        def written(model, processor, photos, decoding):
            captions = first if model.name_or_path == "start" else second
            for photo in photos:
                caption = captions[int(Path(photo.name).stem) - 200]
                yield {"caption": caption, "reached_limit": "yes" if caption.endswith("red") else "no"}

        monkeypatch.setattr("vqar_reward.captioning.greedy._written", written)
        return command("compare", "start", "my run", "--photos", "photos", "--model", reward_folder, "--output", "out")

    return run


@pytest.fixture
def worst_and_best(reward, photo_folder):
    captions = list(map(tiny.sentence, range(9)))
    ranked = [reward.rank(photo_folder / f"{seed}.png", captions) for seed in range(200, 212)]
    return [[candidates[place]["caption"] for candidates in ranked] for place in (-1, 0)]


def test_the_reward_gives_no_win_to_its_own_captioner_and_the_printed_commands_do(duel, worst_and_best, monkeypatch):
    said = duel(*worst_and_best).stdout
    results = metrics_in(Path("out"))
    assert results["captioners"]["my run"]["difference"]["low"] > 0 and results["best"] == {"reward": None}
    assert said.startswith("my run was tuned on this reward") and "beats" not in said
    shutil.rmtree("my run")  # The files of captions hold all that matters.
    by_judge, rate, by_people = (shlex.split(line)[1:] for line in said.splitlines() if line.startswith("  vqar-"))

    monkeypatch.setattr("waitress.server.BaseWSGIServer.run", lambda server: server.close())
    assert CliRunner().invoke(app, [*rate, "--port", "0"], catch_exceptions=False).exit_code == 0
    assert len(Store(Path("out/choices.sqlite")).photos()) == 12
    start, tuned = (pd.read_json(name, lines=True) for name in rate[1:3])
    tuned[["image", "caption"]].assign(rival=start.caption, vote="caption").to_csv("choices.csv", index=False)
    by_people[by_people.index("out/choices.sqlite")] = "choices.csv"
    said = CliRunner().invoke(app, by_people, catch_exceptions=False).stdout
    assert said.startswith("By people's choices, 2-my run.jsonl beats 1-start.jsonl")
    assert "which is no verdict" in said and "vqar-reward rate" not in said

    class Judge(Oracle):
        def raw_logits(self, photos, captions, progress):
            liked = set(zip(tuned.image, tuned.caption, strict=True))
            return np.array([(photo.name, text) in liked for photo, text in zip(photos, captions, strict=True)], float)

    monkeypatch.setattr("vqar_reward.load_reward", lambda name, **_: {"Qwen/Qwen3-VL-8B-Instruct": Judge()}[name])
    said = CliRunner().invoke(app, by_judge, catch_exceptions=False).stdout
    assert "2-my run.jsonl beats 1-start.jsonl" in said and "vqar-reward rate" not in said


def test_the_reward_may_say_that_its_own_captioner_is_worse(duel, worst_and_best):
    assert "start beats my run" in duel(*reversed(worst_and_best)).stdout


def test_loops_and_cuts_show_whatever_the_reward_and_the_page_fits_a_phone(duel, browser, tmp_path):
    duel(["a dog"] * 12, ["a red dog a red dog"] * 3 + ["a dog and a red"] * 6 + ["a dog"] * 3)
    page = tmp_path / "out" / "report.html"
    assert "in a loop is 0.0% for start, and 25.0% for my run" in answer_in(page)
    assert "are cut off is 0.0% for start, and 50.0% for my run" in answer_in(page)
    assert "--task pairs --output out/choices.sqlite" in text_of(page)
    browser.get(page.as_uri())
    assert browser.execute_script(RIGHTMOST_CELL) <= 390


def test_a_judge_that_tuned_it_is_not_the_one_suggested(duel, reward):
    said = duel(["a dog"] * 12, ["a cat"] * 12, reward_parts=parts_of(reward) | {"qwen3-vl-8b-instruct"}).stdout
    assert "--model OpenGVLab/InternVL3-8B-hf" in said and "Qwen" not in said


def test_counts_of_claims_give_no_win_either(command, photo_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("vqar_reward.load_reward", lambda *_, **__: Oracle())
    start = captions_file(photo_folder / "start.csv", ["A cat sits."] * 12)
    tuned = captions_file(photo_folder / "tuned.csv", ["A dog runs."] * 12)
    pd.read_csv(tuned).assign(tuned_on=Oracle().name).to_csv(tuned, index=False)
    said = command("compare", start, tuned, "--output", tmp_path / "out").output
    assert "tuned.csv makes 1.00 true claims a caption, and start.csv 0.00." in said
    assert "more true" not in said and "fewer false" not in said


def test_the_captions_of_check_keep_their_origin_in_any_format(command, reward_folder, blip_folder, photo_folder):
    trained_on = frozenset(Photo(photo_folder / f"{seed}.png").key for seed in (200, 201))
    parts = parts_of(load_reward(reward_folder).baseline())
    tuned = tuned_copy(
        blip_folder, photo_folder.with_name("tuned"), reward_parts=parts, photos=trained_on, max_new_tokens=2
    )
    command("check", photo_folder, "--captioner", tuned, "--no-claims", "--output", tuned / "checked")
    written = pd.read_json(tuned / "checked" / "captions.jsonl", lines=True)
    assert written.caption.str.split().str.len().max() <= 2 and "yes" in set(written.reached_limit)
    written.assign(caption="a dog").to_csv(tuned / "copy.csv", index=False)
    plain = captions_file(photo_folder / "plain.csv", ["a cat"] * 12)
    words = plain, tuned / "copy.csv", "--model", reward_folder, "--where", "caption!=x", "--output", tuned / "out"
    said = command("compare", *words).output
    results = metrics_in(tuned / "out")
    assert (results["photos"], results["trained_photos"], results["left_out_photos"]) == (10, 2, 0)
    assert "copy.csv was tuned on this reward" in said and "Nothing says what wrote photos/plain.csv." in said
    assert "copy.csv --where 'caption!=x' --task pairs" in said


def test_reranked_captions_get_no_win_from_the_reward(command, reward_folder, worst_and_best, photo_folder, tmp_path):
    worst, best = worst_and_best
    both = captions_file(photo_folder / "both.csv", worst + best)
    command("rerank", both, "--model", reward_folder, "--output", photo_folder / "best.csv")
    files = captions_file(photo_folder / "worst.csv", worst), photo_folder / "best.csv"
    said = command("compare", *files, "--model", reward_folder, "--output", tmp_path / "out").stdout
    assert said.startswith("best.csv was tuned or reranked on a reward") and "beats" not in said


def test_a_run_of_an_earlier_release_is_known_by_its_card(command, blip_folder, reward_folder, photo_folder, tmp_path):
    run = shutil.copytree(blip_folder, tmp_path / "run")
    shutil.copytree(blip_folder, run / "best")
    card = f"tags: [image-captioning, vqar]\n\n`blip`, tuned for 4 steps on this reward: {STRICT}.\nmax_new_tokens=5,"
    (run / "README.md").write_text(card)
    expected = Tuning((STRICT,), STRICT_PARTS | {"unknown"}, has_all_photos=False, max_new_tokens=5)
    assert tuning_of(str(run)) == tuning_of(str(run / "best")) == expected and tuning_of(str(blip_folder)) is None
    assert tuning_of(str(Path(__file__).parent / "released" / "checkpoint-1")).reward_parts == {"unknown"}
    more = "--max-photos", 3, "--model", reward_folder, "--output", tmp_path / "out"
    said = command("compare", blip_folder, run / "best", "--photos", photo_folder, *more).output
    assert "best has no full record of the photos" in said and "that may be this one" in said
    assert len(pd.read_json(tmp_path / "out" / "captions" / "2-best.jsonl", lines=True)) == 3


@pytest.mark.parametrize(("text", "message"), [("{", "is damaged"), (json.dumps({"format_version": 2}), "Upgrade")])
def test_a_record_that_cannot_be_read_is_never_taken_for_none(tmp_path, text, message):
    (tmp_path / FILE_NAME).write_text(text)
    with pytest.raises(InputError, match=message):
        tuning_of(str(tmp_path))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("start tuned", "start is a captioner. Add --photos"),
        ("a.csv b.csv --prompt a", "are for captioning"),
        ("start photos --photos photos", "photos holds no captioner"),
        ("start tuned --photos photos", "trained on all 12 photos"),
        ("start tuned --photos broken", "accept a share of failures with --max-failed"),
    ],
)
def test_bad_input_shows_before_a_model_loads(command, blip_folder, photo_folder, monkeypatch, words, message):
    monkeypatch.chdir(photo_folder.parent)
    shutil.copytree(blip_folder, "start")
    tuned_copy(blip_folder, Path("tuned"), photos=frozenset(keys_in(photo_folder)))
    (pictures(Path("broken"), [1]) / "2.png").write_text("no photo")
    result = command("compare", *words.split(), "--model", "absent", "--output", "out")
    assert result.exit_code and message in result.stderr and not Path("out").exists()
