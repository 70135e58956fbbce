"""Every format finds photos, nested cells and the wanted rows in one way, and never guesses."""

import base64
import json
import unicodedata
from pathlib import Path

import datasets
import pandas as pd
import pytest
import tiny
from typer.testing import CliRunner

from vqar_reward import InputError, aggregate, load_ratings
from vqar_reward.cli import app
from vqar_reward.cli.options import Columns
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.data.sources import Source
from vqar_reward.data.statements import load_statements
from vqar_trainers.runs.arguments import DataArguments


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photos(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def save(rows, kind="jsonl", name="rows"):
    path = Path(f"{name}.{kind}")
    if kind in ("json", "jsonl"):
        path.write_text(json.dumps(rows) if kind == "json" else "\n".join(map(json.dumps, rows)))
    else:
        getattr(pd.DataFrame(rows), f"to_{kind.replace('xlsx', 'excel')}")(path, index=False)
    return path


def found(cells, kind="jsonl", column="image", **options):
    """The photo of each cell, or None where there is none."""
    source = Source(save([{column: cell, "caption": "a dog"} for cell in cells], kind), **options)
    return [row.image.as_posix() if not row.fault and Path(row.image).is_file() else None for row in source]


def captions(path, **options):
    return [row.caption for row in Source(path, **options)]


@pytest.mark.parametrize("kind", ["json", "jsonl", "csv", "parquet", "xlsx"])
@pytest.mark.parametrize("column", ["image", "image_id"])
def test_ids_and_bare_names_mean_the_same_in_every_format(kind, column):
    names = ["1.jpg", "val/000000000002.jpg", "COCO_val2014_000000000003.jpg", "dog.v2.png"]
    photos(*names)
    assert found([1, 2, 3], kind, column) == found([1.0, 2.0, 3.0], kind, column) == names[:3]
    assert found(["1", "val/000000000002", "dog.v2", "train/1"], kind, column) == [*names[:2], names[3], None]


def test_digits_at_the_end_of_a_name_are_no_id_and_annotations_give_the_real_one():
    photos("00a3f1.jpg", "img_2.jpg", "9c0.jpg", "3.jpg")
    assert found([0, 1, 2], "json", "image_id") == [None] * 3
    assert "--annotations" in next(iter(Source("rows.json"))).fault
    listed = [{"id": at, "file_name": name} for at, name in enumerate(["00a3f1.jpg", "img_2.jpg"])]
    source = Source(save([{"image_id": at} for at in (1, 0, 3)]), annotations=save({"images": listed}, "json", "val"))
    assert [row.image for row in source] == [Path("img_2.jpg"), Path("00a3f1.jpg"), None]


@pytest.mark.parametrize(
    "start", ["/data/upload/1/", "D:\\sets\\pets\\", "../old/", "export/", "s3://bucket/", "https://photos.example/"]
)
def test_paths_from_elsewhere_are_found_by_name_in_the_named_folder(start, caplog):
    photos("media/a.jpg", "media/more/b.jpg")
    cells = [start + name for name in ("a.jpg", "b.jpg", "c.jpg")]
    assert found(cells, images="media") == ["media/a.jpg", "media/more/b.jpg", None]
    assert caplog.text.count("found by their names") == 1
    assert found(cells) == [None] * 3


def test_a_url_that_is_to_be_fetched_stays_one():
    photos("a.jpg")
    source = Source(save([{"image": "https://photos.example/a.jpg"}]), ".", fetch_urls=True)
    assert [row.image for row in source] == ["https://photos.example/a.jpg"]


def test_a_namesake_in_another_folder_is_not_the_photo():
    photos("media/cats/1.jpg", "media/dogs/1.jpg", "media/dogs/2.jpg")
    cells = ["/old/dogs/1.jpg", "/old/cats/1.jpg", "/old/cats/2.jpg", "cats/2.jpg", "2.jpg"]
    assert found(cells, images="media") == ["media/dogs/1.jpg", "media/cats/1.jpg", None, None, None]


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["/old/1.jpg"], "matches both cats/1.jpg and dogs/1.jpg"), (["/a/2.jpg", "/b/2.jpg"], "may be two photos")],
)
def test_a_name_that_is_not_one_photos_alone_is_refused(cells, message):
    photos("media/cats/1.jpg", "media/dogs/1.jpg", "media/2.jpg")
    with pytest.raises(InputError, match=message):
        found(cells, images="media")


@pytest.mark.parametrize("form", ["{}", "data:image/png;base64,{}", "['{}']"])
@pytest.mark.parametrize("kind", ["png", "jpg", "bmp"])
def test_a_cell_can_hold_the_photo_in_base64(form, kind):
    tiny.picture(0).save(path := Path(f"a.{kind}"))
    (row,) = Source(save([{"image": form.format(base64.b64encode(path.read_bytes()).decode())}], "csv"))
    assert Photo(row.image).content() == path.read_bytes()


@pytest.mark.parametrize("cell", ["['a dog', \"a dog's\"]", '["a dog", "a dog\'s"]', "['a dog'\n \"a dog's\"]"])
def test_a_list_that_was_printed_into_a_cell_is_its_captions(cell):
    rows = [{"image": "a.jpg", "caption": text} for text in (cell, "[1] a cat", "[1]")]
    assert captions(save(rows, "csv")) == ["a dog", "a dog's", "[1] a cat", "[1]"]


@pytest.mark.parametrize("kind", ["json", "jsonl"])
@pytest.mark.parametrize("first", [{"caption": "no photo"}, {"text": "nor caption"}, {"image": "b.jpg"}])
def test_a_row_that_lacks_a_column_reads_the_same_first_or_last(kind, first):
    rows = [first, {"image": "a.jpg", "caption": "a dog"}]
    forward, backward = ([(r.image, r.caption) for r in Source(save(order, kind))] for order in (rows, rows[::-1]))
    assert forward == backward[::-1] and forward[1] == (Path("a.jpg"), "a dog")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("reply.Choices.0.text", ["a dog"]),
        ("reply.choices.-1.text", ["a cat"]),
        ("reply.choices.text", ["a dog", "a cat"]),
    ],
)
@pytest.mark.parametrize("as_cell", [dict, json.dumps])
def test_a_dotted_path_reaches_nested_cells(path, expected, as_cell):
    reply = as_cell({"choices": [{"text": "a dog"}, {"text": "a cat"}]})
    rows = [{"in.put": {"file": "a.jpg"}, "reply": cell} for cell in (None, reply)]
    source = Source(save(rows), image_column="in.put.file", caption_column=path)
    assert [(row.image.name, row.caption) for row in source] == [("a.jpg", text) for text in (None, *expected)]


def test_messages_list_the_paths_that_there_are():
    path = save([{"image": "a.jpg", "reply": {"choices": [{"text": "a dog"}]}}])
    assert "['reply.choices.0.text']" in next(iter(Source(path, caption_column="reply"))).fault
    with pytest.raises(InputError, match=r"its columns are \['image', 'reply.choices.0.text'\]"):
        captions(path, caption_column="reply.text")


def test_the_only_list_of_rows_is_found_and_one_of_several_is_named():
    rows = [{"image": "a.jpg", "caption": "a dog"}]
    assert captions(save({"version": 1, "result": {"data": rows}}, "json")) == ["a dog"]
    assert captions(save({"images": rows}, "json")) == captions(save({"a.jpg": [{"caption": "a dog"}]}, "json"))
    assert captions(save([{"id": 1, "regions": rows * 2}] * 2, "json"), rows="regions") == ["a dog"] * 4
    both = save({"licences": [{"id": 1}], "result": {"data": rows}}, "json")
    assert captions(both, rows="result.data") == ["a dog"]
    for place in (None, "data"):
        with pytest.raises(InputError, match=r"\['licences', 'result.data'\].*--rows"):
            captions(both, rows=place)


def test_the_recipes_read_with_the_same_flags():
    path = save({"licences": [{"id": 1}], "data": [{"image_id": 7, "caption": "a dog\na pet"}]}, "json")
    names = save({"images": [{"id": 7, "file_name": "a.jpg"}]}, "json", "names")
    (example,) = load_photo_set(DataArguments(annotations=names, rows="data", one_caption_per_line=True).source(path))
    assert (example.photo.name, example.captions) == ("a.jpg", ["a dog", "a pet"])


def test_a_cell_of_several_lines_gets_a_notice_and_a_flag(caplog):
    path = save({"a.jpg": {"caption": "A dog runs.\n\ndog, grass"}}, "json")
    assert captions(path, one_caption_per_line=True) == ["A dog runs.", "dog, grass"] and not caplog.text
    assert captions(path) == ["A dog runs.\n\ndog, grass"] and not caplog.text  # Paragraphs are one description.
    path = save({"a.jpg": {"caption": "A dog runs.\ndog, grass"}}, "json")
    assert captions(path) == ["A dog runs.\ndog, grass"] and "--one-caption-per-line" in caplog.text


@pytest.mark.parametrize("kind", ["json", "jsonl", "csv", "parquet"])
def test_a_split_is_chosen_by_its_column(kind):
    path = save([{"image": f"{name}.jpg", "caption": name, "Split": name} for name in ("train", "TEST")], kind)
    assert captions(path, split="test") == ["TEST"] and len(load_photo_set(path)) == 2
    with pytest.raises(InputError, match=r"no row whose `split` is 'tset'.*\['TEST', 'train'\]"):
        captions(path, split="tset")


@pytest.mark.parametrize(
    ("kind", "options", "flag"),
    [
        ("csv", {"split": "test"}, "--split"),
        ("csv", {"rows": "data"}, "--rows"),
        ("csv", {"sheet": "June"}, "--sheet"),
        ("csv", {"config": "en"}, "--dataset-config"),
        ("jsonl", {"header": "image,caption"}, "--header"),
        ("parquet", {"encoding": "cp1252"}, "--encoding"),
    ],
)
def test_a_flag_that_does_not_apply_gets_one_notice(kind, options, flag, caplog):
    source = Source(save([{"image": "a.jpg", "caption": "a dog"}], kind), **options)
    assert len([*source, *source]) == 2 and caplog.text.count(f"{flag} does not apply") == 1


@pytest.mark.parametrize(
    ("where", "message"),
    [("state", "COLUMN=VALUE"), ("stat!=bad", "no 'stat' column"), ("state=fine", r"holds \['bad', 'good'\]")],
)
def test_a_condition_that_is_misspelt_is_refused(where, message):
    with pytest.raises(InputError, match=message):
        captions(save([{"image": "a.jpg", "state": state} for state in ("good", "bad")]), where=[where])


@pytest.mark.parametrize(("wanted", "typed"), [("good", " Good."), ("good", "\uff47ood"), ("1", 1.0), ("true", True)])
def test_a_condition_is_met_however_the_value_was_typed(wanted, typed):
    rows = [{"image": "a.jpg", "caption": text, "state": cell} for text, cell in [("a dog", typed), ("a cat", 10)]]
    assert captions(save(rows), where=[f"state={wanted}"]) == ["a dog"]


def test_a_crowd_platforms_export_names_its_raters_and_leaves_out_rows():
    votes = [("W1", "Approved", "Yes"), ("W2", "Submitted", "Yes"), ("W3", "Rejected", "No"), ("W4", "Approved", "No")]
    rows = [{"Worker": w, "Status": s, "In.url": "a.jpg", "In.caption": "a dog", "Out.ok": v} for w, s, v in votes]
    words = f"aggregate --ratings {save(rows, 'csv')} --output out --drop-rater W4 --where Status!=rejected"
    words += " --image-column In.url --caption-column In.caption --rating-column Out.ok"
    assert "--rater-column" in CliRunner().invoke(app, words.split()).stderr
    CliRunner().invoke(app, [*words.split(), "--rater-column", "Worker"])
    assert load_ratings("out/all.jsonl")[["rating", "votes"]].to_numpy().tolist() == [[1, 2]]
    assert list(json.loads(Path("out/metrics.json").read_text())["raters"]) == ["W1", "W2"]


@pytest.mark.parametrize("mark", ["NaN", "n/a", "NA", "#DIV/0!", "#N/A", "#NAME?", "null", "-", None])
@pytest.mark.parametrize(("column", "kind"), [("rating", "csv"), ("vote", "jsonl"), ("rating", "xlsx")])
def test_a_mark_for_a_missing_rating_is_skipped_and_counted(mark, column, kind, caplog):
    rows = [{"image": "a.jpg", "caption": text, column: cell} for text, cell in [("a dog", "1"), ("a cat", mark)]]
    assert load_ratings(save(rows, kind)).caption.to_list() == ["a dog"] and "left out 1 rows" in caplog.text


def test_votes_without_a_rater_are_not_one_raters():
    rows = [{"image": "a.jpg", "caption": "a dog", "vote": "yes", "rater": float("nan")}] * 2
    assert aggregate(save(rows), "out")["splits"]["train"]["votes"] == 2


def test_statements_find_their_photos_and_refuse_splits_under_another_name():
    photos("a.jpg")
    rows = [{"image": "a", "sentence": text, "label": label} for text, label in [("a dog", "true"), ("a cat", "false")]]
    assert [(one.photo.name, one.true, one.false) for one in load_statements(save(rows))] == [
        ("a.jpg", ["a dog"], ["a cat"])
    ]
    with pytest.raises(InputError, match=r"'spilt' holds 'test'.*name it `split`"):
        load_statements(save([row | {"spilt": "test"} for row in rows]))


def test_img2datasets_parquet_with_the_photos_inside(command, reward, reward_folder, tmp_path):
    (folder := tmp_path / "download").mkdir()
    photo = Photo(tiny.picture(0)).content()
    rows = {"caption": ["a cat", "a dog"], "status": ["failed", "success"], "jpg": [None, photo]}
    pd.DataFrame(rows).to_parquet(folder / "00000.parquet")
    (folder / "00000_stats.json").write_text('{"count": 2}')
    command("score", folder, "--model", reward_folder, "--output", tmp_path / "out.parquet")
    failed, scored = pd.read_parquet(tmp_path / "out.parquet").itertuples()
    assert "empty" in failed.error and scored.score == pytest.approx(reward.score(photo, "a dog")[0], abs=1e-5)


def workbook(**sheets):
    with pd.ExcelWriter("book.xlsx") as book:
        for name, texts in sheets.items():
            rows = [{"image": "a.jpg", "caption": text} for text in texts]
            pd.DataFrame(rows).to_excel(book, sheet_name=name, index=False)
    return "book.xlsx"


def test_one_of_several_sheets_must_be_named(caplog):
    path = workbook(May=["a dog"], June=["a cat", "a bird"], Sheet3=[])
    with pytest.raises(InputError, match=r"the sheets \['May', 'June'\].*--sheet"):
        captions(path)
    with pytest.raises(InputError, match=r"no sheet 'July'.*'June'"):
        captions(path, sheet="July")
    for flags in (Columns(sheet="june"), DataArguments(sheet="June")):
        assert [row.caption for row in flags.source(path)] == ["a cat", "a bird"]
    assert not caplog.text


def test_empty_sheets_do_not_count():
    assert captions(workbook(Sheet1=[], June=["a cat"], Sheet3=[])) == ["a cat"]


@pytest.mark.parametrize("start", ["https://photos.example/up/", "/old/up/", "D:\\up\\", "s3://bucket/"])
@pytest.mark.parametrize("between", [", ", ",", ";", " | ", "\n", " "])
def test_a_cell_with_several_photos_is_none_of_them(start, between):
    photos("media/mug.jpg", "media/back.jpg")
    cells = [f"{start}mug.jpg{between}{start}back.jpg", f"{start}back.jpg"]
    both, one = Source(save([{"image": cell} for cell in cells]), "media")
    assert "has 2 images" in both.why_no_file and one.image == Path("media/back.jpg")


def test_one_path_or_url_may_hold_the_marks_that_part_several():
    photos("media/a.jpg, b.jpg", "media/c.jpg", "media/d.jpg copy.jpg")
    cells = ["a.jpg, b.jpg", "https://cdn.example/w_9,h_9/https://photos.example/c.jpg", "/old/d.jpg copy.jpg"]
    assert found(cells, images="media") == ["media/a.jpg, b.jpg", "media/c.jpg", "media/d.jpg copy.jpg"]


@pytest.mark.parametrize(
    ("start", "images"),
    [
        ("/data/local-files/?d=", None),
        ("/data/local-files/?d=", "photos"),
        ("https://studio.example/data/local-files/?d=", "photos"),
        ("file:///home/me/", "photos"),
        ("", None),
    ],
)
def test_a_link_leads_to_the_photo_whose_path_it_escapes(start, images):
    names = ["photos/my dog.jpg", "photos/cat.jpg", "photos/horse.jpg"]
    photos(*names)
    cells = ["photos/my%20dog.jpg", "photos/cat.jpg", "photos%5Chorse.jpg", "photos/no%20dog.jpg"]
    assert found([start + cell for cell in cells], images=images) == [*names, None]


@pytest.mark.parametrize("start", ["", "/old/"])
def test_a_file_may_have_an_escape_in_its_own_name(start):
    photos("media/my%20dog.jpg", "media/my dog.jpg")
    assert found([f"{start}my%20dog.jpg"], images="media") == ["media/my%20dog.jpg"]


@pytest.mark.parametrize(
    "cell", ["été/café.jpg", "été/café", "café", "/old/été/café.jpg", "https://x.example/caf%C3%A9.jpg"]
)
@pytest.mark.parametrize("forms", [("NFC", "NFD", "NFD"), ("NFD", "NFC", "NFC"), ("NFC", "NFC", "NFD")])
def test_accents_match_however_they_are_stored(cell, forms):
    cell, folder, name = map(unicodedata.normalize, forms, (cell, "été", "café.jpg"))
    photos(stored := f"media/{folder}/{name}")
    (photo,) = found([cell], images="media")
    assert Path(photo).samefile(stored)


def test_a_saved_dataset_is_read_by_its_splits():
    splits = {name: datasets.Dataset.from_dict({"image": ["a.jpg"], "text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert captions("saved") == ["train"] and captions("saved", split="test") == captions("saved/test") == ["test"]
    assert [Source(name, split="test").unused_flags() for name in ("saved", "saved/train")] == [[], ["--split"]]
    with pytest.raises(InputError, match=r"no split 'dev'.*\['train', 'test'\]"):
        captions("saved", split="dev")
