"""Files as people keep them: each gives the clean file's rows, or a message that names the cause and the fix."""

import json

import pillow_heif
import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vqar_reward import InputError
from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.data.sources import Source
from vqar_reward.data.tables import read_rows
from vqar_reward.data.writing import write_rows

CLEAN = "image,caption\nin/a.jpg,A café\nb.jpg,a cat\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="pairs.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(row.image.relative_to(tmp_path).as_posix(), row.caption) for row in Source(tmp_path / name, **options)]

    return read


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.replace("/", "\\"), {}),
        ("\n\n" + CLEAN, {}),
        ("Captions; second try, 2026\n" + CLEAN, {}),
        ("sep=;\n" + CLEAN.replace(",", ";"), {}),
        (CLEAN.replace("é\n", "é,,\n"), {}),
        (CLEAN.replace(",", ", ").replace("A café", '"A café"'), {}),
        (CLEAN.replace("caption", "caption,notes").replace("é", "é," + "x" * 200_000), {}),
        (CLEAN.replace("A café", "<__dj__image> A café <|__dj__eoc|>"), {}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16", "name": "pairs.txt"}),
        ("A café\tin/a.jpg\na cat\tb.jpg\n", {"header": "caption,image", "name": "pairs.tsv"}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_table_reads_as_the_clean_one(read, content, options):
    assert read(content, **options) == [("in/a.jpg", "A café"), ("b.jpg", "a cat")]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN.encode("utf-16"), "pairs.csv", "--encoding utf-16"),
        ('{"image": "a.jpg", "caption": "café"}'.encode("cp1252"), "pairs.jsonl", "--encoding cp1252"),
        ("a dog\ta.jpg\na cat\tb.jpg\n", "pairs.tsv", "--header caption,image"),
        (
            'image,caption\na.jpg,"Friends\nb.jpg,a cat\nc.jpg,a 12"\n',
            "pairs.csv",
            "row 2: a double quote.*--no-quoting",
        ),
        ('{"image": "a.jpg"}\n{"image": "b.jpg"}', "pairs.json", "name it .jsonl"),
    ],
)
def test_an_unclear_table_names_the_fix(read, content, name, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize("first", ['"STOP" sign', '"Friends'])
def test_stray_quotes_are_plain_text_between_tabs_or_on_request(read, first):
    text, expected = f'image,caption\na.jpg,{first}\nb.jpg,a 12"\n', [("a.jpg", first), ("b.jpg", 'a 12"')]
    assert read(text.replace(",", "\t"), "pairs.tsv") == read(text, quoting=False) == expected


def test_a_short_row_has_no_caption_and_unnamed_columns_are_all_kept(read, tmp_path):
    assert read("image,caption,,\na.jpg,a dog,one,two\nb.jpg\n") == [("a.jpg", "a dog"), ("b.jpg", None)]
    assert list(next(read_rows(tmp_path / "pairs.csv"))[1].values()) == ["a.jpg", "a dog", "one", "two"]


@pytest.mark.parametrize("kind", ["csv", "tsv"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(st.text("'\"=-+@,;|\t\r\n a1é").map(lambda text: text.lstrip(" ")))
def test_our_own_tables_read_back_exactly(tmp_path, kind, text):
    rows = [{"image": "a.jpg", "caption": text, "=note": text}]
    write_rows(tmp_path / f"out.{kind}", lambda: rows, {})
    assert [row for _, row in read_rows(tmp_path / f"out.{kind}")] == rows


@pytest.mark.parametrize(
    ("cells", "stored"),
    [
        ([{}, {}], ["{}", "{}"]),
        ([{}, {"a": 1}], [{"a": None}, {"a": 1}]),
        ([[{"a": {}}], None], ['[{"a": {}}]', None]),
        ([1, 2.5], [1.0, 2.5]),
        ([1, "one"], ["1", "one"]),
        ([["a"], "bc"], ['["a"]', "bc"]),
        ([2**64, 1], [str(2**64), "1"]),
        (["cut \ud83d", float("nan")], ["cut \\ud83d", None]),
    ],
)
@pytest.mark.parametrize("chunk", [1, 2])
def test_parquet_stores_a_column_of_any_json(tmp_path, monkeypatch, cells, stored, chunk):
    monkeypatch.setattr("vqar_reward.data.schemas._CHUNK_ROWS", chunk)
    write_rows(tmp_path / "out.parquet", lambda: [{"cell": cell} for cell in cells], {"cell": ""})
    assert [row["cell"] for _, row in read_rows(tmp_path / "out.parquet")] == stored


def test_json_lines_have_null_for_what_json_has_no_number_for(tmp_path):
    write_rows(tmp_path / "out.jsonl", lambda: [{"a": float("nan"), "b": [{"c": float("-inf")}, 1.5]}], {})
    assert (tmp_path / "out.jsonl").read_text() == '{"a": null, "b": [{"c": null}, 1.5]}\n'


def test_a_folder_has_photos_of_every_common_format(tmp_path):
    for name, kind in {"a.avif": "AVIF", "b.jfif": "JPEG", "c.WEBP": "WEBP"}.items():
        tiny.picture(0).save(tmp_path / name, kind)
    pillow_heif.from_pillow(tiny.picture(0)).save(tmp_path / "d.heic")
    assert [example.photo.open().size for example in load_photo_set(tmp_path)] == [(48, 32)] * 4


def test_a_text_of_several_lines_gets_a_notice_and_a_flag(tmp_path, caplog):
    tiny.picture(0).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("A dog.\n\nIt runs.\n")
    assert [row.caption for row in Source(tmp_path, one_caption_per_file=True)] == ["A dog.\nIt runs."]
    assert not caplog.text
    source = Source(tmp_path)
    assert [row.caption for _ in range(2) for row in source] == ["A dog.", "It runs."] * 2
    assert caplog.text.count("--one-caption-per-file") == 1


@pytest.mark.parametrize("document", [[{"image_id": 1, "caption": "a dog"}], {"001": "a dog"}])
def test_a_name_that_fits_two_photos_is_refused(read, tmp_path, document):
    for folder in ("train", "val"):
        (tmp_path / folder).mkdir()
        tiny.picture(0).save(tmp_path / folder / "001.png")
    with pytest.raises(InputError, match=r"matches both train/001.png and val/001.png.*--images"):
        read(json.dumps(document), "results.json")
    assert read(json.dumps(document), "results.json", images=tmp_path / "val") == [("val/001.png", "a dog")]


def test_karpathys_splits_are_kept_apart_for_training(read):
    images = [{"filename": f"{s}.jpg", "split": s, "sentences": [{"raw": s}]} for s in ("train", "restval", "test")]
    text = json.dumps({"images": images})
    assert [caption for _, caption in read(text, "all.json", split="train")] == ["train", "restval"]
    assert len(read(text, "all.json")) == 3
