"""No output replaces an input or another's file, appears in part, or takes private files to the Hub."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
from typer.testing import CliRunner

from vqar_reward import InputError, VQARReward, aggregate, evaluate
from vqar_reward.cli import app
from vqar_reward.files import reserve_results, whole_file, whole_folder, whole_model, whole_output
from vqar_reward.hub import local_folder
from vqar_reward.report.document import Report
from vqar_trainers.runs.caption_table import CaptionTable


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path):
    """A Hub that is a folder for each branch."""

    def upload_folder(repo_id, folder_path, revision, **_):
        assert revision is None or mock.call(repo_id, branch=revision, exist_ok=True) in api().create_branch.mock_calls
        shutil.copytree(folder_path, tmp_path / "hub" / (revision or "main"), dirs_exist_ok=True)

    with mock.patch("vqar_reward.hub.HfApi") as api, mock.patch("transformers.trainer.hf_api") as trainers_api:
        api().upload_folder = trainers_api().upload_folder = upload_folder
        yield tmp_path / "hub"


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_run_never_replaces_what_it_starts_from(run, reward_folder, tmp_path, capsys, use_peft):
    folder = run(max_steps=1)
    shutil.copytree(folder / "checkpoint-1", folder / "best")
    reward = shutil.copytree(reward_folder, tmp_path / "reward")
    cases = [{"model_name_or_path": folder / inside} for inside in ("", "best", "checkpoint-1")]
    cases += [{"reward_name_or_path": reward, "output_dir": reward}, {"dataset_name": folder / "samples.jsonl"}]
    before = contents(tmp_path)
    for changes in cases:
        with pytest.raises(SystemExit):
            run(**changes, overwrite_output_dir=True, use_peft=use_peft)
        assert capsys.readouterr().err.splitlines()[-1].endswith(("Choose another output.", "or move it."))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_recorded", [True, False])
def test_overwriting_a_run_deletes_its_own_files_and_refuses_their_lookalikes(run, capsys, is_recorded):
    folder = run(max_steps=2, save_steps=1)
    if not is_recorded:
        (folder / ".vqar-run.json").unlink()
    names = ["model.safetensors.bak", "model-keep.safetensors", "checkpoint-notes.txt", "checkpoint-2/notes.txt"]
    for name in names + ["adapter_model.safetensors", "completions.jsonl"] * is_recorded:
        (folder / name).write_text("mine")
        before = contents(folder)
        with pytest.raises(SystemExit):
            run(overwrite_output_dir=True)
        assert f"{name} exists, and this command did not write it" in capsys.readouterr().err
        assert contents(folder) == before
        (folder / name).unlink()

    (folder / names[0]).write_text("mine")
    run(max_steps=3, save_steps=1, resume_from_checkpoint="latest")
    (folder / names[0]).rename(folder / "notes.txt")
    run(max_steps=1, use_peft=True, overwrite_output_dir=True)
    left = {path.name for pattern in ("checkpoint-*", "*.safetensors", "*.txt") for path in folder.glob(pattern)}
    assert left == {"checkpoint-1", "adapter_model.safetensors", "notes.txt"}


def test_a_run_that_died_within_a_checkpoint_can_be_overwritten(run, tmp_path):
    with mock.patch("torch.save", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run(max_steps=2)
    assert (tmp_path / "run" / "checkpoint-2" / "model.safetensors").exists()
    assert not (run(max_steps=1, overwrite_output_dir=True) / "checkpoint-2").exists()


@pytest.mark.parametrize("name", ["README.md", "config.json", "tokenizer.json"])
def test_a_run_leaves_a_projects_own_files_alone(run, tmp_path, capsys, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(SystemExit):
        run(output_dir=tmp_path, overwrite_output_dir=True)
    assert "did not write it" in capsys.readouterr().err and (tmp_path / name).read_text() == "{}"


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("aggregate --ratings {ratings} --output out", "out/train.jsonl"),
        ("evaluate --ratings {ratings} --model {model} --output out", "out/metrics.json"),
        ("ablate --ratings {ratings} --model {model} --output out", "out/ablations.csv"),
        ("audit {ratings} --output out", "out/report.html"),
        ("compare {ratings} {copy} --model {model} --output out", "out/report.html"),
        ("train --ratings {ratings} --model {model} --output out --overwrite", "out/config.json"),
        ("calibrate --ratings {ratings} --model {model} --output out --overwrite", "out/README.md"),
        ("score {ratings} --model {model} --output out/mine.csv", "out/mine.csv"),
        ("score {ratings} --model {model} --output out/new.csv", "out/new.csv.partial/notes.txt"),
        ("score {ratings} --model {model} --output out/new.csv", "out/new.csv.partial/0.json"),
        ("filter {ratings} --model {model} --output new.csv --report out/index.html", "out/index.html"),
    ],
)
def test_no_command_replaces_a_file_that_it_did_not_write(words, name, ratings, reward_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).parent.mkdir(parents=True)
    Path(name).write_text("mine\nand important\n")
    words = words.format(ratings=ratings, model=reward_folder, copy=shutil.copy(ratings, "copy.csv"))
    before, result = contents(tmp_path), CliRunner().invoke(app, words.split())
    assert "did not write it" in result.stderr and contents(tmp_path) == before


def test_a_command_replaces_its_own_earlier_output(command, reward, reward_folder, other_ratings, tmp_path):
    for _ in range(2):
        aggregate(other_ratings, tmp_path / "rated")
        outputs = "--output", tmp_path / "scored.csv", "--report", tmp_path / "page.html"
        assert command("score", tmp_path / "rated" / "dev.jsonl", *outputs, "--model", reward_folder).exit_code == 0
    with pytest.raises(InputError, match="did not write it"):
        evaluate(reward, other_ratings, tmp_path / "rated")


def test_a_table_that_only_looks_like_an_output_is_the_users(command, reward_folder, photo_folder, tmp_path):
    (mine := tmp_path / "my_grades.csv").write_text(text := "image,caption,score\n/a.png,graded by me,5\n")
    assert "did not write it" in command("score", photo_folder, "--model", reward_folder, "--output", mine).stderr
    with pytest.raises(InputError, match="did not write it"):
        CaptionTable(str(photo_folder), str(mine), ["score"])
    assert mine.read_text() == text


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("score {photos} --model {model} --output out.csv", "out.csv"),
        ("score {photos} --model {model} --output out.csv --report page.html", "page.html"),
        ("check {photos} --model {strict} --output out", "out/claims.jsonl"),
        ("calibrate --ratings {ratings} --model {model} --output out --overwrite", "out/README.md"),
    ],
)
def test_an_output_that_was_edited_is_the_users(
    command, photo_folder, reward_folder, strict_folder, other_ratings, tmp_path, monkeypatch, words, name
):
    monkeypatch.chdir(tmp_path)
    words = words.format(photos=photo_folder, model=reward_folder, strict=strict_folder, ratings=other_ratings).split()
    assert [command(*words).exit_code for _ in range(2)] == [0, 0]
    Path(name).write_bytes(edited := Path(name).read_bytes() + b"\n")
    assert "changed since" in command(*words).stderr and Path(name).read_bytes() == edited


def test_a_recipe_replaces_its_own_table(photo_folder, tmp_path):
    for caption in ("a dog", "a cat"):
        CaptionTable(str(photo_folder), str(tmp_path / "out.csv"), []).write([("a.png", {"caption": caption})])
    assert (tmp_path / "out.csv").read_text().endswith("a cat\n")


def write_results(folder, *names, inputs=()):
    reserve_results(folder, names, inputs, "metrics.json", "mine")
    with whole_folder(folder, "metrics.json") as draft:
        for name in (*names, "metrics.json"):
            (draft / name).write_text(f'{{"mine": {len(names)}}}')


@pytest.mark.parametrize("claims", ["untouched", "edited", "an input"])
def test_an_earlier_runs_file_goes_unless_the_user_has_taken_it_up(tmp_path, claims):
    path = tmp_path / "claims.jsonl"
    write_results(tmp_path, path.name)
    if claims == "edited":
        path.write_text("corrected")
    write_results(tmp_path, inputs=[path] * (claims == "an input"))
    assert path.exists() == (claims != "untouched")


def test_results_that_were_half_moved_in_can_be_replaced(tmp_path):
    write_results(tmp_path, "a", "b")
    replace = Path.replace

    def dying(path, target):
        if target.name == "b":
            raise KeyboardInterrupt
        return replace(path, target)

    with mock.patch.object(Path, "replace", dying), pytest.raises(KeyboardInterrupt):
        write_results(tmp_path, "a", "b", "c")
    write_results(tmp_path, "a", "b", "c")
    assert (tmp_path / "b").read_text() == '{"mine": 3}'


def test_a_file_that_the_user_saves_during_the_work_stays(tmp_path):
    with pytest.raises(InputError, match="did not write it"), whole_output(tmp_path / "out.csv") as draft:
        draft.write_text("ours")
        (tmp_path / "out.csv").write_text("mine")
    assert contents(tmp_path) == {Path("out.csv"): b"mine"}


SAVING = """
import sys
from pathlib import Path
from vqar_reward.files import new_folder, whole_file, whole_model

folder = Path(sys.argv[1])
with whole_file(folder / "a") as file, whole_model(folder, "b"), new_folder(folder / "c"):
    file.touch()
    print(flush=True)
    input()
"""


def test_a_save_removes_the_drafts_of_a_killed_process_and_spares_a_live_ones(tmp_path):
    def drafts_after_a_save():
        with whole_model(tmp_path, "config.json") as draft:
            (draft / "config.json").touch()
        return len(list(tmp_path.glob(".*.writing")))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SAVING, tmp_path], **pipes) as other:
        other.stdout.readline()
        assert drafts_after_a_save() == 3
        other.kill()
    assert drafts_after_a_save() == 0


def test_another_machines_draft_goes_only_when_it_is_long_abandoned(tmp_path):
    old, fresh, mine = (tmp_path / f".{name}.writing" for name in ("vqar-a-9-0", "vqar-b-9999999-0", "novel"))
    for path in (old, fresh, mine):
        path.touch()
    for path in (old, mine):
        os.utime(path, (0, 0))
    with whole_file(tmp_path / "out") as draft:
        draft.touch()
    assert set(tmp_path.glob(".*")) == {fresh, mine}


def test_aggregating_a_table_takes_away_the_votes_of_an_earlier_run(other_ratings, tmp_path):
    votes, output = shutil.copy(Path(__file__).with_name("released") / "votes.sqlite", tmp_path), tmp_path / "rated"
    aggregate(votes, output)
    aggregate(other_ratings, output)
    assert not (output / "votes.csv").exists()


def test_aggregating_spares_votes_that_are_its_input_or_not_its_own(other_ratings, tmp_path):
    votes, output = shutil.copy(Path(__file__).with_name("released") / "votes.sqlite", tmp_path), tmp_path / "rated"
    aggregate(votes, output)
    before = (output / "votes.csv").read_bytes()
    aggregate(output / "votes.csv", output)
    aggregate(other_ratings, output)
    with pytest.raises(InputError, match="did not write it"):
        aggregate(votes, output)
    assert (output / "votes.csv").read_bytes() == before


def test_a_reward_is_not_recalibrated_in_place(command, reward_folder, other_ratings, tmp_path):
    folder = shutil.copytree(reward_folder, tmp_path / "reward")
    result = command("calibrate", "--ratings", other_ratings, "--model", folder, "--output", folder, "--overwrite")
    assert "is an input" in result.stderr and contents(folder) == contents(reward_folder)


def test_an_output_that_cannot_be_written_is_found_before_the_work(command, ratings, tmp_path):
    with mock.patch("tempfile.TemporaryFile", side_effect=PermissionError(13, "Permission denied")):
        result = command("train", "--ratings", ratings, "--model", "never/loaded", "--output", tmp_path / "new")
    assert "Cannot write" in result.stderr and "Permission denied" in result.stderr


def test_a_save_that_fails_leaves_the_earlier_reward_whole(reward, tmp_path):
    reward.save_pretrained(tmp_path)
    before, reward.config.logit_bias = contents(tmp_path), 5.0
    with mock.patch("transformers.modeling_utils.safe_save_file", side_effect=OSError), pytest.raises(OSError):
        reward.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.fixture
def offline(reward, tmp_path):
    """A folder with a reward whose backbone is nowhere else."""
    reward.preload().config.backbone = str(tmp_path / "gone")
    reward.save_pretrained(tmp_path / "offline", include_backbone=True)
    return tmp_path / "offline"


def logit_of(folder):
    return VQARReward.from_pretrained(folder, dtype="float32").logits(tiny.picture(0), "a dog")[0]


def test_a_reward_that_is_saved_over_itself_still_loads_offline(offline):
    before, files = logit_of(offline), contents(offline).keys()
    VQARReward.from_pretrained(offline).save_pretrained(offline)
    assert logit_of(offline) == before and contents(offline).keys() == files


def test_a_save_that_is_killed_at_any_rename_leaves_the_old_reward_or_the_new(offline, tmp_path, monkeypatch):
    old, changed, moments = logit_of(offline), VQARReward.from_pretrained(offline, dtype="float32"), []
    changed.config.logit_bias += 1
    for weight in changed.parameters():
        weight.data *= 1.1

    def after_a_copy(rename):
        return lambda *paths: moments.append(shutil.copytree(offline, tmp_path / str(len(moments)))) or rename(*paths)

    with monkeypatch.context() as watched:
        for name in ("rename", "replace"):
            watched.setattr(Path, name, after_a_copy(getattr(Path, name)))
        changed.save_pretrained(offline)
    new = logit_of(offline)
    assert old != new and [logit_of(moment) for moment in moments] == [old] * 2 + [new] * 6

    recovered = VQARReward.from_pretrained(moments[3], dtype="float32")
    for _ in range(2):
        recovered.save_pretrained(moments[3])
    assert logit_of(moments[3]) == new and not (moments[3] / ".incoming").exists()


def test_a_report_that_fails_leaves_the_earlier_one_whole(tmp_path):
    def half(path, text, **_):
        path.write_bytes(text[:10].encode())
        raise OSError

    (tmp_path / "report.html").write_text("earlier")
    with mock.patch.object(Path, "write_text", half), pytest.raises(OSError):
        Report("Later", []).write(tmp_path / "report.html")
    assert contents(tmp_path) == {Path("report.html"): b"earlier"}


def test_a_run_pushes_its_model_and_its_card_alone(run_with_report, hub, tmp_path):
    run_with_report(push_to_hub=True, hub_revision="tuned", save_steps=1, max_steps=2)
    pushed = contents(hub / "tuned")
    assert {path.suffix for path in pushed} == {".json", ".md", ".safetensors"} and not (hub / "main").exists()
    assert b"A captioner tuned with PPO" in pushed[Path("README.md")]
    assert [path for path, content in pushed.items() if str(tmp_path.parent).encode() in content] == []


def test_a_reward_goes_to_a_branch_and_a_subfolder_with_its_backbone_and_comes_back(reward, backbone, hub, tmp_path):
    reward.push_to_hub("someone/rewards", include_backbone=True, subfolder="small", revision="next")

    def download(name, allow_patterns, **_):
        for path in (hub / "next").glob(allow_patterns):
            (tmp_path / "cache" / path.relative_to(hub / "next")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / "cache" / path.relative_to(hub / "next"))
        return tmp_path / "cache"

    with mock.patch("vqar_reward.hub.snapshot_download", download):
        assert contents(local_folder("someone/rewards", Path("small", "backbone"))) == contents(backbone)
    loaded = VQARReward.from_pretrained(hub / "next", subfolder="small", dtype="float32")
    np.testing.assert_array_equal(loaded.score(tiny.picture(0), "a dog"), reward.score(tiny.picture(0), "a dog"))
