"""Shards and folders of photos, in and out."""

import io
import json
import shutil
import tarfile

import pandas as pd
import pytest
import tiny
import webdataset

from vqar_reward import VQARReward
from vqar_reward.jobs import shards as shard_jobs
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


@pytest.fixture
def shards(tmp_path):
    """As img2dataset leaves them, with its logs beside each."""
    (folder := tmp_path / "shards").mkdir()
    for number in range(3):
        with webdataset.TarWriter(str(folder / f"{number:05}.tar"), encoder=False) as writer:
            for seed in range(5 * number, 5 * number + 5):
                writer.write(sample(seed))
        pd.DataFrame({"status": ["success"]}).to_parquet(folder / f"{number:05}.parquet")
        (folder / f"{number:05}_stats.json").write_text("{}")
    return folder


@pytest.fixture
def job(command, reward_folder, tmp_path):
    def run(name, source, *more, output="out/"):
        return command(name, source, "--model", reward_folder, "--output", f"{tmp_path}/{output}", *more)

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
    assert result.exit_code == 0 and "00001.tar is damaged" in result.output
    assert [len(members(tmp_path / "out" / f"{n:05}.tar")) for n in range(3)] == [
        20,
        0 if damage == "empty" else 12,
        20,
    ]
    assert job("filter", shards, "--threshold", 0, "--strict", output="other/").exit_code == 1


def test_a_killed_job_resumes_at_the_unfinished_shards(job, shards, tmp_path, monkeypatch):
    scored, results = [], shard_jobs.Job.results

    def dying(job, task):
        scored.append(job.source.name.name)
        if len(scored) == 2:
            raise KeyboardInterrupt
        return results(job, task)

    monkeypatch.setattr(shard_jobs.Job, "results", dying)
    job("filter", shards, "--threshold", 0)
    assert [path.name for path in (tmp_path / "out").glob("*.tar")] == ["00000.tar"]
    assert "Wrote 15 of 15" in job("filter", shards, "--threshold", 0).output
    assert "Wrote 0 of 15" in job("filter", shards, "--threshold", 1).output
    assert scored == ["00000.tar", "00001.tar", "00001.tar", "00002.tar"]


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


def test_the_screen_keeps_pairs_from_the_strict_reward(job, shards, strict_folder, expected, monkeypatch, request):
    monkeypatch.setattr("vqar_reward.scorers.vqar.stored.PACKAGED", request.getfixturevalue("reward_folder"))
    asked, judge = [], VQARReward.judge

    def counting(reward, photos, *others):
        asked.extend(photos if reward.config.verifier else ())
        return judge(reward, photos, *others)

    monkeypatch.setattr(VQARReward, "judge", counting)
    screen = expected.nlargest(5).iloc[-2:].mean()
    result = job("filter", shards, "--model", strict_folder, "--screen", screen, "--threshold", 1e-9)
    assert len(asked) == 4 and "Wrote 4 of 15" in result.output
