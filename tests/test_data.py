import struct

import layouts
import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps
from typer.testing import CliRunner

from vqar_reward import InputError, load_ratings
from vqar_reward.cli import app
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.data.splits import split_of
from vqar_reward.data.tables import read_rows
from vqar_reward.text.chat_output import completion_text
from vqar_reward.text.words import normalise

PICTURE = tiny.picture(0)
VOTES = 'image,caption,vote\n007.jpg,None,yes\n007.jpg,None,NO\nb.jpg,"a dog, wet",1\n'


def read(tmp_path, text, name="ratings.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    table = load_ratings(tmp_path / name)
    return [(row.image.removeprefix(f"{tmp_path}/"), row.caption, row.rating) for row in table.itertuples()]


@pytest.mark.parametrize(
    "text",
    [
        VOTES,
        "\ufeff" + VOTES.replace("\n", "\r\n"),
        VOTES.replace("NO\n", "NO\n\n,,\n"),
        VOTES.replace("image,caption,vote", "Image, Caption ,VOTE"),
        "image;caption;yes;no\n007.jpg;None;2;2\nb.jpg;a dog, wet;3;0\n",
        "caption\timage\trating\nNone\t007.jpg\t0.5\na dog, wet\tb.jpg\t1\n",
        "\nMy ratings, 2026\n" + VOTES.replace("yes\n", "yes,\n") + "c.jpg,unrated,\n",
        VOTES.replace("007.jpg,None,NO", ".\\007.jpg,None,NO").replace("image,caption", "file_name,text"),
        "image;caption;rating\n007.jpg;None;0,5\nb.jpg;a dog, wet;1\n",
        VOTES + "c.jpg,skipped,yes\n" + "c.jpg,skipped,skip\n" * 3,
    ],
)
def test_ratings_read_the_same_however_they_are_saved(tmp_path, text):
    assert read(tmp_path, text) == [("007.jpg", "None", 0.5), ("b.jpg", "a dog, wet", 1.0)]


def test_ratings_in_json_lines_and_parquet(tmp_path):
    table = pd.DataFrame({"image": ["a.jpg"] * 2, "caption": ["2020-01-01"] * 2, "vote": [True, False]})
    assert read(tmp_path, table.to_json(orient="records", lines=True), "r.jsonl") == [("a.jpg", "2020-01-01", 0.5)]
    assert read(tmp_path, table.to_parquet(), "r.parquet") == [("a.jpg", "2020-01-01", 0.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption,rating\na.jpg,a dog,4\n", "row 2: `rating` is '4'.*from 0 to 1.*--rating-scale 1 5"),
        ("image,caption,rating\na.jpg,a dog,inf\n", "from 0 to 1"),
        ("image,caption,yes,no\na.jpg,a dog,-1,2\n", "whole number"),
        ("image,caption,vote\na.jpg,a dog,maybe\n", "the vote is 'maybe'"),
        ("image,caption\na.jpg,a dog\n", "has no rating"),
        ("photo,caption,vote\na.jpg,a dog,yes\n", "no 'image' column"),
        ("image,caption,vote\na.jpg,a dog, wet,yes\n", "double quotes"),
        ("image,caption,vote\na.jpg," + "a" * 5001 + ",yes\n", "row 2: A caption has 5,001"),
        ("image,caption,vote\n", "no usable ratings"),
        ("image,caption,vote\na.jpg,café,yes\n".encode("cp1252"), "not UTF-8.*--encoding"),
    ],
)
def test_bad_ratings_name_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_split_depends_on_the_file_name_alone():
    splits = [split_of(f"{number}.jpg") for number in range(2000)]
    assert splits == [split_of(f"/elsewhere/{number}.jpg") for number in range(2000)]
    assert [splits.count(name) / 2000 for name in ("train", "dev", "test")] == pytest.approx(
        [0.6, 0.15, 0.25], abs=0.03
    )


def test_flickr8k_has_its_published_ratings_and_disjoint_splits(flickr8k):
    ratings = load_ratings(flickr8k)
    assert ratings.votes.min() >= 3 and 0.04 < (ratings.rating > 0.5).mean() < 0.07
    names = [{e.photo.name for e in load_photo_set(flickr8k, split)} for split in ("train", "tune", "dev", "test")]
    assert len(names[1]) == 300 and len(set.union(*names)) == sum(map(len, names))
    assert set(ratings.image) <= names[3]


@pytest.mark.parametrize("layout", layouts.ALL)
def test_every_layout_gives_the_same_photos(tmp_path, layout):
    rows = [(f"{seed}.png", tiny.sentence(seed)) for seed in range(3)]
    for seed, (name, _) in enumerate(rows):
        tiny.picture(seed).save(tmp_path / name)
    found = [(example.photo.key, example.captions) for example in load_photo_set(layout(tmp_path, rows))]
    assert found == [(Photo(tmp_path / name).key, [caption]) for name, caption in rows]


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    with Image.open(tmp_path / "turned.png") as opened:
        for form in (tmp_path / "turned.png", opened):
            np.testing.assert_array_equal(Photo(form).open(), PICTURE)


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("RGBA", (4, 4), (255, 0, 0, 0)), (255, 255, 255)),
        (Image.new("I;16", (4, 4), 32896), (128, 128, 128)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), (255, 0, 0)),
        (Image.new("RGB", (4, 4), "blue").convert("P"), (0, 0, 255)),
    ],
)
def test_each_mode_opens_as_a_viewer_shows_it(image, colour):
    assert Photo(image).open().getpixel((0, 0)) == colour


@pytest.mark.parametrize("array", [np.full((8, 8, 3), -1.0), np.full((8, 8, 3), 200.0), np.zeros((3, 8, 3), np.uint8)])
def test_ambiguous_arrays_are_refused(array):
    with pytest.raises(InputError, match=r"ambiguous|Cannot tell"):
        Photo(array)


@given(st.lists(st.sampled_from(["a", "dog's", "T-shirt,", "wet.", "2", "Café"]), min_size=1))
def test_normalising_ignores_case_and_spacing(words):
    assert normalise("  ".join(words).upper().replace(",", " ,") + "\n") == normalise(" ".join(words))


def test_a_table_can_have_one_column(tmp_path):
    (tmp_path / "photos.csv").write_text("image\na.jpg\n")
    assert list(read_rows(tmp_path / "photos.csv")) == [(2, {"image": "a.jpg"})]


def test_grades_are_read_on_their_scale_from_named_columns(tmp_path):
    rows = [{"photo": "a.jpg", "hyp": text, "grade": grade} for text, grade in [("a", 5), ("b", 2), ("c", 1)]]
    pd.DataFrame(rows).to_json(tmp_path / "grades.jsonl", orient="records", lines=True)
    flags = "--image-column photo --caption-column hyp --rating-column grade --rating-scale 1 5".split()
    words = ["aggregate", "--ratings", str(tmp_path / "grades.jsonl"), "--output", str(tmp_path / "out"), *flags]
    assert CliRunner().invoke(app, words).exit_code == 0
    assert load_ratings(tmp_path / "out" / "all.jsonl").rating.to_list() == [1, 0.25, 0]


def test_an_odd_exif_tag_changes_nothing(tmp_path):
    # Orientation 6, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHHIHHHHI4sI", 2, 0x0112, 3, 1, 6, 0, 0x011A, 2, 3, b"72", 0)
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "odd.png", exif=b"II*\0\x08\0\0\0" + tags)
    np.testing.assert_array_equal(Photo(tmp_path / "odd.png").open(), PICTURE)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    PICTURE.save(tmp_path / "turned.png", exif=exif)
    with Image.open(tmp_path / "turned.png") as opened:
        np.testing.assert_array_equal(Photo(tmp_path / "turned.png").open(), ImageOps.exif_transpose(opened))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_large_photo_is_decoded_at_a_reduced_size(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("vqar_reward.data.images.FULL_SIZE_PIXELS", 100**2)
    Image.new("RGB", (400, 240), "grey").save(tmp_path / f"large.{suffix}")
    picture = Photo(tmp_path / f"large.{suffix}").open()
    assert (picture.size, picture.getpixel((0, 0))) == ((100, 60), (128, 128, 128))


def test_32_bit_pixels_of_no_clear_range_are_refused():
    with pytest.raises(InputError, match="no standard range"):
        Photo(Image.new("I", (4, 4), 200)).open()


def test_a_resized_tensor_may_overshoot():
    assert Photo(np.linspace(-0.05, 1.0000002, 25).reshape(5, 5)).open().getextrema()[0] == (0, 255)


def test_invisible_characters_do_not_count_and_half_a_character_is_refused():
    assert normalise("\ufeffA do\u00adg.\u200b") == "a dog"
    with pytest.raises(InputError, match="half of a character"):
        normalise("a dog \ud83d")


@pytest.mark.parametrize(
    ("completion", "caption"),
    [
        ("I should look.\n</think>\nA dog.", "A dog."),
        ("<think>A cat.</think> <answer>A dog.</answer>", "A dog."),
        ("<think>A dog, I think, and", ""),
        ([{"role": "assistant", "content": "A dog.", "reasoning_content": "A cat."}], "A dog."),
        (" 3 < 4 ", " 3 < 4 "),
    ],
)
def test_only_the_answer_of_a_completion_counts(completion, caption):
    assert completion_text(completion) == caption


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("fill", "outline", "background"),
    [
        ("white", "white", "black"),
        ("#f0f0f0", "#f0f0f0", "black"),
        ("black", "black", "white"),
        ("white", "black", "white"),  # a drawing, whose lines black would hide
        ("red", "white", "white"),  # a cut-out with a fringe
    ],
)
def test_a_figure_gets_a_background_that_shows_it(tmp_path, mode, fill, outline, background):
    figure = Image.new("RGBA", (40, 40))
    ImageDraw.Draw(figure).rectangle((8, 8, 32, 32), fill, outline)
    figure.convert(mode).save(tmp_path / "figure.png")
    picture = Photo(tmp_path / "figure.png").open()
    assert picture.getpixel((0, 0)) == Image.new("RGB", (1, 1), background).getpixel((0, 0))
    assert len(picture.getcolors()) > 1
