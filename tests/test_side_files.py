"""The texts beside photos, in a folder and in a shard."""

import os
import tarfile
from pathlib import Path

import datasets
import pandas as pd
import pytest
import tiny

from vqar_reward import InputError
from vqar_reward.data.shards import Copy
from vqar_reward.data.sources import Source


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(files):
    Path("set").mkdir()
    for name, content in files.items():
        Path("set", name).write_bytes(content)
    return "set"


def shard(files):
    root = folder(files)
    with tarfile.open("0.tar", "w") as archive:
        for name in files:
            archive.add(Path(root, name), name)
    return "0.tar"


def pairs(name, **options):
    return [(row.cells["image"], row.caption) for row in Source(name, **options)]


@pytest.mark.parametrize("layout", [folder, shard])
def test_a_text_may_keep_its_photos_extension(layout):
    files = {"a.jpg": b"", "a.jpg.txt": b"a dog", "b.png": b"", "b.png.txt": b"a cat"}
    files |= {"c.jpg": b"", "c.jpg.txt": b"bird, sky", "c.txt": b"a bird"}
    assert pairs(layout(files)) == [("a.jpg", "a dog"), ("b.png", "a cat"), ("c.jpg", "a bird")]


def test_a_picture_with_such_a_text_is_no_side_file():
    files = {"a.jpg": b"", "a.jpg.txt": b"a dog", "a_mask.png": b"", "a_mask.png.txt": b"a mask"}
    assert pairs(folder(files)) == [("a.jpg", "a dog"), ("a_mask.png", "a mask")]


def test_a_new_caption_takes_the_place_of_such_a_text():
    source = Source(shard({"a.jpg": b"", "a.jpg.txt": b"A dog. A dragon."}))
    source.shard_reader.copy(Path("0.tar"), Path("1.tar"), [Copy(True, "A dog.")])
    assert pairs("1.tar") == [("a.jpg", "A dog.")]


@pytest.mark.parametrize(
    ("stems", "text"),
    [(["shot 10.15.01", "shot 10.16.40"], "txt"), (["a.v2"], "txt"), (["a.v2"], "json"), (["a", "a.1"], "txt")],
)
def test_a_dot_in_a_samples_name_is_given_as_the_cause(stems, text):
    (row,) = Source(shard({f"{stem}.{kind}": b'{"caption": "a dog"}' for stem in stems for kind in ("jpg", text)}))
    assert "key ends at the first dot" in str(row.image) and "--" not in str(row.image)


def test_a_samples_own_parts_may_have_dots():
    views = {f"1.{side}.{kind}": side.encode() for side in ("left", "right") for kind in ("jpg", "txt")}
    masked = {"2.jpg": b"", "2.txt": b"a dog", "2.mask.png": b"", "2.mask.json": b"{}"}
    path = shard(views | masked)
    assert pairs(path, image_column="left.jpg", caption_column="left.txt")[0] == ("1.left.jpg", "left")
    assert pairs(path)[1] == ("2.jpg", "a dog")


def test_a_subfolder_that_cannot_be_read_is_not_passed_over(monkeypatch):
    Path(folder({"a.jpg": b""}), "locked").mkdir()
    scandir = os.scandir

    def guarded(path):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(InputError, match="locked cannot be read"):
        pairs("set")


MIXED = {"a.jpg": b"", "a.txt": "a café".encode("cp1252"), "b.jpg": b"", "b.txt": "a café".encode()}


def test_the_one_text_of_a_folder_in_another_encoding_is_to_be_saved_again():
    with pytest.raises(InputError, match=r"a\.txt is not UTF-8 text\. Save it as UTF-8"):
        pairs(folder(MIXED))


def test_the_one_text_of_a_shard_in_another_encoding_is_to_be_saved_again():
    odd, sound = Source(shard(MIXED))
    assert "a.txt is not UTF-8 text. Save it as UTF-8" in str(odd.image) and sound.caption == "a café"


def test_embedded_photos_are_written_to_json_lines_and_read_again(command, reward_folder, tmp_path):
    rows = {"image": [tiny.picture(0), tiny.picture(1)], "text": ["a dog", "a cat"]}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path / "saved")
    for source, output in (("saved", "first.jsonl"), ("first.jsonl", "second.jsonl")):
        command("score", tmp_path / source, "--model", reward_folder, "--output", tmp_path / output)
    first, second = (pd.read_json(tmp_path / name, lines=True).score for name in ("first.jsonl", "second.jsonl"))
    assert first.nunique() == 2 and second.tolist() == pytest.approx(first.tolist())
