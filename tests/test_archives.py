"""No member of a shard goes without a word, however the tar file was made or harmed."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from vqar_reward import InputError
from vqar_reward.data.images import Member, Photo
from vqar_reward.data.samples import Damage, samples_in
from vqar_reward.data.shards import Copy, ShardReader


def tar(*members, style=tarfile.USTAR_FORMAT):
    """Each member is a name, which is also its content, or a link's name, type and target."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=style) as archive:
        for member in members:
            name, kind, target = (member, tarfile.REGTYPE, "") if isinstance(member, str) else member
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size, info.mtime = kind, target, 0 if target else len(name), 0.5
            archive.addfile(info, io.BytesIO(name.encode()))
    return file.getvalue()


def numbered(keys, **options):
    return tar(*(f"{key}.{kind}" for key in keys for kind in ("jpg", "txt")), **options)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "in.tar").write_bytes(content)
        samples = list(samples_in(tmp_path / "in.tar"))
        return [one.key for one in samples if not one.fault], [one.fault for one in samples if one.fault]

    return read


@pytest.mark.parametrize("style", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("filler", [b"\0", b"x"])
def test_a_lost_block_is_reported_wherever_it_lies_and_costs_only_its_neighbours(read, style, filler):
    whole = numbered(range(20), style=style)
    assert read(whole) == ([str(key) for key in range(20)], [])
    for start in range(0, whole.index(b"18.jpg") - 4096, 512):
        keys, faults = read(whole[:start] + filler * 4096 + whole[start + 4096 :])
        assert any(isinstance(fault, Damage) for fault in faults) and len(keys) >= 16, start


@pytest.mark.parametrize("is_zero_filled", [False, True])
def test_a_shard_that_ends_early_is_reported_wherever_it_does(read, is_zero_filled):
    whole = numbered(range(20))
    for end in range(0, len(whole) // 2, 300):
        _, faults = read(whole[:end].ljust(len(whole) * is_zero_filled, b"\0"))
        assert isinstance(faults[-1], Damage), end


@pytest.mark.parametrize("record", [512, 10240, 1 << 16])
def test_joined_archives_are_read_whole_and_padding_is_no_damage(read, record):
    first, second = (numbered(keys)[:4096] + bytes(1024) for keys in ("ab", "cd"))
    first, second = (part + bytes(-len(part) % record) for part in (first, second))
    assert read(first) == (["a", "b"], [])
    keys, (seam,) = read(first + second)
    assert keys == list("abcd") and "two tar files joined" in str(seam)


def test_a_lost_block_inside_a_jpeg_is_told_from_a_plain_background(tmp_path):
    picture = Image.new("L", (2000, 2000), 255)
    picture.paste(Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 2000), np.uint8)))
    picture.save(path := tmp_path / "in.tar", "JPEG", optimize=True)
    whole = path.read_bytes()
    photo = Photo(Member(path, "a.jpg", 0, len(whole)))
    photo.check()
    assert bytes(4096) in whole
    path.write_bytes(whole[:5000] + bytes(4096) + whole[9096:])
    with pytest.raises(InputError, match="its shard is damaged"):
        photo.check()


def test_neighbours_with_one_key_are_apart_unless_their_members_are_mixed(read):
    assert read(numbered("aab")) == (list("aab"), [])
    keys, faults = read(tar("a.jpg", "a.jpg", "a.txt", "a.txt", "b.jpg"))
    assert keys == ["b"] and "members are mixed" in str(faults[0])


def test_links_are_followed_and_copied_as_files(read, tmp_path):
    links = [("b.jpg", tarfile.LNKTYPE, "a.jpg"), ("in/c.jpg", tarfile.SYMTYPE, "../e.jpg")]
    keys, (fault,) = read(tar("a.jpg", *links, ("d.jpg", tarfile.SYMTYPE, "/photos/d.jpg"), "e.jpg"))
    assert keys == ["a", "b", "in/c", "e"] and "d.jpg is a link to no file" in str(fault)
    ShardReader().copy(tmp_path / "in.tar", tmp_path / "out.tar", map(Copy, [False, True, True, False, False]))
    with tarfile.open(tmp_path / "out.tar") as archive:
        copied = {info.name: archive.extractfile(info).read() for info in archive}
    assert copied == {"b.jpg": b"a.jpg", "in/c.jpg": b"e.jpg"}


def test_a_sample_with_two_photos_needs_one_named(read, tmp_path):
    read(tar("a.jpg", "a.png", "a.txt"))
    (unclear,), (named,) = (ShardReader(image_column=kind).records(tmp_path / "in.tar") for kind in (None, "png"))
    assert "--image-column" in str(unclear.image) and named.image.read_bytes() == b"a.png"
