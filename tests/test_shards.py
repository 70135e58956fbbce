"""Shards and folders of photos, in and out."""

import io
import json
import multiprocessing
import os
import shutil
import sys
import tarfile

import datasets
import pandas as pd
import pillow_heif
import pytest
import tiny
import webdataset
from accelerate import debug_launcher

from vqar_reward import VQARReward
from vqar_reward.apps.jobs import shard_job as shard_jobs
from vqar_reward.cli import app
from vqar_trainers import load_photo_set


def sample(seed):
    buffer = io.BytesIO()
    tiny.picture(seed).save(buffer, "PNG")
    about = json.dumps({"url": f"photos/{seed}"}).encode()
    caption = f"{tiny.sentence(seed)}. {tiny.sentence(seed + 1)}.\n".encode()
    return {
        "__key__": f"part/{seed:03}",
        "png": buffer.getvalue(),
        "txt": caption,
        "json": about,
        "mask.bin": b"\0\xff",
    }


def members(path):
    with tarfile.open(path) as archive:
        return {info.name: archive.extractfile(info).read() for info in archive}


def pack(path, samples):
    path.parent.mkdir(exist_ok=True)
    with webdataset.TarWriter(str(path), encoder=False) as writer:
        for one in samples:
            writer.write(one)
    return path


@pytest.fixture
def last_sentence_is_false(monkeypatch):
    def prune(_, photos, captions, threshold):
        return [caption.rpartition(". ")[0] for caption in captions]

    monkeypatch.setattr(VQARReward, "prune", prune)


@pytest.fixture
def shards(tmp_path):
    """As img2dataset leaves them, with its logs beside each."""
    (folder := tmp_path / "shards").mkdir()
    for number in range(3):
        pack(folder / f"{number:05}.tar", map(sample, range(5 * number, 5 * number + 5)))
        pd.DataFrame({"status": ["success"]}).to_parquet(folder / f"{number:05}.parquet")
        (folder / f"{number:05}_stats.json").write_text("{}")
    return folder


@pytest.fixture
def job(command, reward_folder, tmp_path):
    def run(name, source, *more, output="out/", model=reward_folder):
        return command(name, source, "--model", model, "--output", f"{tmp_path}/{output}", *more)

    return run


@pytest.fixture
def expected(reward):
    samples = list(map(sample, range(15)))
    scores = reward.score([one["png"] for one in samples], [one["txt"].decode() for one in samples])
    return pd.Series(scores, [one["__key__"] for one in samples])


@pytest.mark.parametrize("pattern", ["", "*.tar", "{00000..00002}.tar"])
def test_score_writes_a_table_for_each_shard(job, shards, pattern, expected, tmp_path):
    job("score", shards / pattern)
    table = pd.concat(map(pd.read_parquet, sorted((tmp_path / "out").glob("*.parquet"))))
    assert table.key.to_list() == list(expected.index) and table.url.iloc[1] == "photos/1"
    assert table.score.to_list() == pytest.approx(expected.to_list(), abs=1e-5)


def test_shards_also_go_to_one_table_and_to_the_recipes(job, shards, expected, run, tmp_path):
    job("score", shards, output="all.csv")
    assert pd.read_csv(tmp_path / "all.csv").score.to_list() == pytest.approx(expected.to_list(), abs=1e-5)
    assert load_photo_set(shards)[6].photo.content() == sample(6)["png"]
    assert (run(dataset_name=shards, max_steps=1) / "model.safetensors").exists()


@pytest.mark.parametrize("rule", ["--top-share", "--threshold"])
def test_filter_copies_every_member_of_the_kept_samples(job, shards, expected, rule, tmp_path):
    best = expected.nlargest(7)
    job("filter", shards, rule, 0.4 if rule == "--top-share" else best.iloc[-2:].mean())
    written = sorted((tmp_path / "out").glob("*.tar"))
    for path in written:
        kept = {name: content for name, content in members(shards / path.name).items() if name[:8] in best.index[:6]}
        assert list(members(path).items()) == list(kept.items())
    read_back = webdataset.WebDataset(list(map(str, written)), shardshuffle=False, empty_check=False)
    assert {one["__key__"] for one in read_back} == set(best.index[:6])


def test_prune_changes_the_caption_alone(job, shards, reward, tmp_path):
    before = members(shards / "00000.tar")
    keys = [name[:8] for name in before if name.endswith(".txt")]
    photos, captions = [before[f"{key}.png"] for key in keys], [before[f"{key}.txt"].decode().strip() for key in keys]
    cut = sum(claim["score"] for claim in reward.claims(photos, captions)[0]) / 2
    job("prune", shards / "00000.tar", "--threshold", cut)
    pruned, after = reward.prune(photos, captions, threshold=cut), members(tmp_path / "out" / "00000.tar")
    wanted = {name: content for name, content in before.items() if pruned[keys.index(name[:8])]}
    wanted |= {f"{k}.txt": new.encode() for k, old, new in zip(keys, captions, pruned, strict=True) if "" != new != old}
    assert after == wanted and 0 < len(after[f"{keys[0]}.txt"]) < len(captions[0])


@pytest.mark.parametrize("damage", ["cut in a member", "cut between members", "broken header", "empty"])
def test_a_damaged_shard_is_named_and_loses_nothing_else(job, shards, damage, tmp_path):
    path = shards / "00001.tar"
    with tarfile.open(path) as archive:
        info, whole = archive.getmember("part/008.png"), path.read_bytes()
    ends = {"cut in a member": info.offset_data + 9, "cut between members": info.offset, "empty": 0}
    broken = whole[: info.offset] + b"x" * 512 + whole[info.offset + 512 :]
    path.write_bytes(whole[: ends[damage]] if damage in ends else broken)
    result = job("filter", shards, "--threshold", 0)
    assert result.exit_code == 3 and "00001.tar is damaged" in result.output and "of at least" in result.output
    whole_samples = {"empty": 0, "broken header": 4}.get(damage, 3)
    assert [len(members(tmp_path / "out" / f"{n:05}.tar")) for n in range(3)] == [20, 4 * whole_samples, 20]
    assert job("filter", shards, "--threshold", 0, "--stop-on-error", output="other/").exit_code == 1


@pytest.mark.parametrize("left", [0, 10_000, "zeros", "a dead link"])
@pytest.mark.parametrize(("words", "name"), [(["filter", "--threshold", 0], "00001.tar"), (["score"], "00001.parquet")])
def test_a_rerun_on_a_spoilt_shard_keeps_its_earlier_output(job, shards, tmp_path, left, words, name):
    def run(*more):
        return job(words[0], shards, *words[1:], *more)

    run()
    shard = shards / "00001.tar"
    whole = shard.read_bytes()
    before = (tmp_path / "out" / name).read_bytes()
    shard.unlink()
    if left == "a dead link":
        shard.symlink_to("gone")
    else:
        shard.write_bytes(bytes(10240) if left == "zeros" else whole[:left])
    result = run()
    assert result.exit_code == 3 and f"more of their shards: {name}." in result.output
    assert "Wrote 10 of at least 1" in result.output and "cannot be counted: 00001.tar." in result.output
    assert [run("--max-failed", share).exit_code for share in (0.3, 0.4)] == [3, 0]
    assert (tmp_path / "out" / name).read_bytes() == before

    shard.unlink()
    shard.write_bytes(whole)
    result = run()
    assert result.exit_code == 0 and "Wrote 15 of 15" in result.output


def test_damage_is_not_counted_as_a_row_of_one_table(job, shards):
    (shards / "00001.tar").write_bytes(b"")
    result = job("filter", shards, "--threshold", 0, output="all.csv")
    assert result.exit_code == 3 and "Wrote 10 of at least 10" in result.output and "33.3% of" in result.output


def test_check_says_that_a_shard_was_lost_and_keeps_its_fuller_results(command, shards, tmp_path):
    def check(output, *more):
        return command("check", shards, "--no-claims", "--output", tmp_path / output, *more)

    assert check("full").exit_code == 0
    (shards / "00001.tar").write_bytes(b"")
    assert "was made from 15" in check("full").output
    assert [check("part", "--max-failed", share).exit_code for share in (0.3, 0.34)] == [3, 0]


def test_an_output_shard_that_was_changed_is_not_replaced(job, shards, tmp_path):
    job("filter", shards, "--threshold", 0)
    mine = pack(tmp_path / "out" / "00000.tar", [sample(20)])
    assert "changed since" in job("filter", shards, "--threshold", 1).output and len(members(mine)) == 4


@pytest.mark.parametrize("words", [["filter", "--threshold", 0], ["prune", "--threshold", 0]])
def test_a_copied_sample_holds_only_the_text_that_was_judged(job, tmp_path, words):
    hidden = "A dragon sits. <answer>A dog runs.</answer>"
    in_json = {"__key__": "b", "png": sample(1)["png"], "json": json.dumps({"caption": hidden}).encode()}
    shard = pack(tmp_path / "in.tar", [sample(0) | {"txt": hidden.encode()}, in_json])
    job(words[0], shard, *words[1:])
    copied = members(tmp_path / "out" / "in.tar")
    assert (copied["part/000.txt"], copied["b.json"]) == (b"A dog runs.", b'{"caption": "A dog runs."}')


def test_a_killed_job_resumes_at_the_unfinished_shards(job, shards, tmp_path, monkeypatch):
    scored, results = [], shard_jobs.Job.results

    def dying(job, *others):
        scored.append(job.source.name.name)
        if len(scored) == 2:
            raise KeyboardInterrupt
        return results(job, *others)

    monkeypatch.setattr(shard_jobs.Job, "results", dying)
    job("filter", shards, "--threshold", 0)
    assert [path.name for path in (tmp_path / "out").glob("*.tar")] == ["00000.tar"]
    assert "Wrote 15 of 15" in job("filter", shards, "--threshold", 0).output
    assert "Wrote 0 of 15" in job("filter", shards, "--threshold", 1).output
    assert scored == ["00000.tar", "00001.tar", "00001.tar", "00002.tar"]


@pytest.mark.parametrize(
    ("flags", "kind", "pruned"),
    [
        ([], "txt", "Un café"),
        (["--caption-column", "short.txt"], "short.txt", "Thé"),
        (["--caption-column", "long"], "json", {"long": "Crème", "by": [{"text": "Pâte. No."}]}),
        (["--caption-column", "by.0.text"], "json", {"long": "Crème. No.", "by": [{"text": "Pâte"}]}),
    ],
)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.usefixtures("last_sentence_is_false")
def test_prune_writes_a_caption_where_and_as_it_was_read(job, tmp_path, flags, kind, pruned, encoding):
    fields = '{"long": "Crème. No.", "by": [{"text": "Pâte. No."}]}'
    texts = {"txt": "Un café. No.", "short.txt": "Thé. No.", "json": fields}
    shard = pack(tmp_path / "in.tar", [sample(0) | {name: text.encode(encoding) for name, text in texts.items()}])
    job("prune", shard, "--encoding", encoding, *flags)
    before, after = members(shard), members(tmp_path / "out" / "in.tar")
    text = after.pop(f"part/000.{kind}").decode(encoding)
    assert (json.loads(text) if kind == "json" else text) == pruned
    assert after == {name: content for name, content in before.items() if name != f"part/000.{kind}"}


def test_the_outputs_of_an_earlier_run_on_other_shards_are_named(job, shards):
    assert "not from this run" not in job("filter", shards, "--threshold", 0).output
    assert "not from this run: 00000.tar, 00002.tar." in job("filter", shards / "00001.tar", "--threshold", 1).output


@pytest.mark.parametrize("folder", ["first", "second"])
def test_a_shard_with_anothers_name_size_and_time_is_scored(job, reward, tmp_path, folder):
    before = pack(tmp_path / "first" / "0.tar", [sample(0)]).stat()
    job("score", tmp_path / "first")
    other = pack(tmp_path / folder / "0.tar", [sample(0) | {"txt": b"a cat"}])
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert other.stat().st_size == before.st_size
    job("score", other)
    found = pd.read_parquet(tmp_path / "out" / "0.parquet").score.to_list()
    assert found == pytest.approx(reward.score(sample(0)["png"], "a cat"), abs=1e-5)


def test_a_rerun_scores_the_samples_that_failed_and_no_others(job, tmp_path, monkeypatch):
    pillow_heif.from_pillow(tiny.picture(1)).save(heic := io.BytesIO())
    shard = pack(tmp_path / "in.tar", [sample(0), {"__key__": "b", "heic": heic.getvalue(), "txt": b"a cat"}])
    with monkeypatch.context() as without_the_extra:
        without_the_extra.setitem(sys.modules, "pillow_heif", None)
        assert "Wrote 1 of 2" in job("filter", shard, "--threshold", 0).output
    asked, logits = [], VQARReward.logits
    monkeypatch.setattr(VQARReward, "logits", lambda self, *pairs: asked.extend(pairs[1]) or logits(self, *pairs))
    assert "Wrote 2 of 2" in job("filter", shard, "--threshold", 0).output and asked == ["a cat"]


def test_a_folder_with_a_journal_of_the_first_format_is_taken_up(job, shards, tmp_path):
    (tmp_path / "out" / ".vqar-reward").mkdir(parents=True)
    notes = {"stamp": "0" * 64, "results": [1.5, "an error"], "rule": "filter 0.0", "written": 1}
    (tmp_path / "out" / ".vqar-reward" / "00000.tar.json").write_text(json.dumps(notes))
    unrecorded = pack(tmp_path / "out" / "00000.tar", [sample(0)])
    assert "did not write it" in job("filter", shards, "--threshold", 0).output
    unrecorded.unlink()
    assert "Wrote 15 of 15" in job("filter", shards, "--threshold", 0).output


def test_the_tables_of_uneven_shards_load_as_one_and_keep_every_field(job, tmp_path):
    def having(seed, **fields):
        return sample(seed) | {"json": json.dumps(fields).encode()}

    pack(tmp_path / "in" / "1.tar", [having(0, exif={}, size=1, key="mine", caption="alt", score=3, aesthetic=None)])
    pack(tmp_path / "in" / "0.tar", [])
    pack(tmp_path / "in" / "2.tar", [having(1, size="big", aesthetic=float("nan")), having(2, image=7) | {"png": b"?"}])
    job("score", tmp_path / "in")
    table = pd.read_parquet(tmp_path / "out")
    rows = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=tmp_path / "cache")
    assert rows.column_names == list(table) and table.error.notna().to_list() == [False, False, True]
    assert rows.select_columns(["key", "exif", "size", "json_key", "json_caption", "json_image"]).to_dict() == {
        "key": ["part/000", "part/001", "part/002"],
        "exif": ["{}", None, None],
        "size": ["1", "big", None],
        "json_key": ["mine", None, None],
        "json_caption": ["alt", None, None],
        "json_image": [None, None, 7],
    }
    assert rows[0]["previous_score"] == 3


def test_shards_in_which_every_sample_fails_end_with_the_cause(job, shards):
    result = job("score", shards, "--caption-column", "long")
    assert result.exit_code == 1 and "Name one of ['txt', 'url']" in result.output.splitlines()[-1]


def _filter_as_one_of_two(shards, model):
    app(f"filter {shards} --output {shards.parent}/out --top-share 0.4 --model {model} --dtype float32".split())


def test_two_processes_share_uneven_shards_and_one_ranking(shards, reward_folder, expected, tmp_path):
    work = (_filter_as_one_of_two, (shards, reward_folder))
    launcher = multiprocessing.get_context("spawn").Process(target=debug_launcher, args=work)
    launcher.start()
    launcher.join()
    kept = {name[:8] for path in (tmp_path / "out").glob("*.tar") for name in members(path)}
    assert kept == set(expected.nlargest(6).index)


@pytest.mark.parametrize("output", ["shards/", "copy/"])
def test_shards_are_never_replaced(job, shards, output, tmp_path):
    shutil.copytree(shards, tmp_path / "copy")
    assert job("filter", shards, "--threshold", 1, output=output).exit_code == 1
    assert len(members(tmp_path / output / "00000.tar")) == 20


def test_a_folder_of_photos_is_filtered_into_another(job, photo_folder, reward, tmp_path):
    (photo_folder / "200.json").write_bytes(b"{ }")
    (photo_folder / "200.txt").write_bytes(b"\xef\xbb\xbfa dog runs\r\n")
    job("filter", photo_folder, "--top-share", 0.5, "--rejected", f"{tmp_path}/rest/")
    kept, rest = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("out", "rest"))
    assert kept | rest == {path.name: path.read_bytes() for path in photo_folder.iterdir()}
    assert sum(name.endswith(".png") for name in kept) == 6 and not kept.keys() & rest.keys()
    assert "not empty" in job("filter", photo_folder).output


def test_side_files_go_with_their_photo_and_every_photo_goes_somewhere(job, tmp_path):
    (folder := tmp_path / "set").mkdir()
    kept = {"a.png", "a.txt", "a-masklabel.png", "a.mask.npy", "a.png.json", "a_0512x0512.npz"}
    rejected = {"a_2.png", "a_2.npz", "a_2_depth.png", "b.png", "b.txt"}  # One has no caption, and one is gone.
    for name in kept | rejected | {"dataset.toml"}:
        (folder / name).write_text("a dog")
    for name in ("a.png", "a_2.png"):
        tiny.picture(0).save(folder / name)
    (folder / "b.png").unlink()
    (folder / "b.png").symlink_to("gone.png")
    result = job("filter", folder, "--threshold", 0, "--rejected", f"{tmp_path}/rest/")
    assert [{path.name for path in (tmp_path / name).iterdir()} for name in ("out", "rest")] == [kept, rejected]
    assert "Wrote 1 of 3" in result.output and "dataset.toml belong to no photo" in result.output


def test_an_output_inside_the_folder_of_rejects_is_refused_before_the_work(job, photo_folder, tmp_path):
    result = job("filter", photo_folder, "--rejected", tmp_path / "rest", output="rest/kept")
    assert "inside another output" in result.output and not (tmp_path / "rest").exists()


def test_the_screen_keeps_pairs_from_the_strict_reward(job, shards, strict_folder, expected, monkeypatch, request):
    monkeypatch.setattr("vqar_reward.reward.checkpoint.PACKAGED", request.getfixturevalue("reward_folder"))
    asked, judge = [], VQARReward.forward

    def counting(reward, photos, *others, **options):
        asked.extend(photos if reward.config.verifier else ())
        return judge(reward, photos, *others, **options)

    monkeypatch.setattr(VQARReward, "forward", counting)
    screen = expected.nlargest(5).iloc[-2:].mean()
    result = job("filter", shards, "--screen", screen, "--threshold", 1e-9, model=strict_folder)
    assert len(asked) == 4 and "Wrote 4 of 15" in result.output
