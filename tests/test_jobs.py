"""`score`, `rerank`, `filter` and `compare`."""

import csv
import json
import multiprocessing
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from unittest import mock

import layouts
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from accelerate import PartialState, debug_launcher

from vqar_reward import VQARReward
from vqar_reward.apps.jobs import scoring
from vqar_reward.claims.verdicts import Verdict
from vqar_reward.cli import app
from vqar_reward.data.tables import read_rows

ROWS = [{"id": f"00{n}", "image": f"{n % 3}.png", "caption": tiny.sentence(n), "note": "None"} for n in range(10)]


@pytest.fixture(autouse=True)
def in_a_folder_of_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scoring, "CHUNK_ROWS", 4)
    for seed in range(3):
        tiny.picture(seed).save(f"{seed}.png")
    save(ROWS)


@pytest.fixture
def run(command, reward_folder):
    return lambda words: command(*words.split(), "--model", reward_folder)


@pytest.fixture
def scores(reward):
    return reward.score([row["image"] for row in ROWS], [row["caption"] for row in ROWS])


@pytest.fixture
def load(tmp_path):
    return lambda name: [row for _, row in read_rows(tmp_path / name)]


def save(rows, name="pairs.csv"):
    pd.DataFrame(rows).to_csv(name, index=False)


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "parquet"])
def test_score_adds_the_apis_number_and_changes_nothing_else(run, load, scores, tmp_path, kind):
    result = run(f"score pairs.csv --output out.{kind}")
    assert (result.exit_code, result.stdout) == (0, "")
    rows = load(f"out.{kind}")
    assert [float(row.pop("score")) for row in rows] == pytest.approx(scores, abs=1e-5)
    assert rows == ROWS
    assert [path.name for path in sorted(tmp_path.glob("*out*"))] == [f".out.{kind}.vqar", f"out.{kind}"]


@pytest.mark.parametrize("layout", layouts.ALL)
def test_every_layout_scores_the_same(run, load, scores, tmp_path, layout):
    source = layout(tmp_path, [(row["image"], row["caption"]) for row in ROWS[:3]])
    run(f"score {source} --output ../{layout.__name__}.parquet")
    assert [row["score"] for row in load(f"../{layout.__name__}.parquet")] == pytest.approx(scores[:3], abs=1e-5)


def test_options_name_the_columns_and_the_folder(run, load, scores, tmp_path):
    (tmp_path / "tables").mkdir()
    save([{"file": row["image"], "alt": row["caption"]} for row in ROWS], "tables/pairs.csv")
    run("score tables/pairs.csv --output out.jsonl --images . --image-column file --caption-column alt")
    assert [row["score"] for row in load("out.jsonl")] == pytest.approx(scores, abs=1e-5)


def test_one_photo_can_be_given_directly(run, reward):
    printed = run("score --image 0.png --caption dog --caption cat").stdout.split()
    assert list(map(float, printed)) == pytest.approx(reward.score("0.png", ["dog", "cat"]), abs=1e-5)


def test_parquet_keeps_its_types_and_json_its_values(run, load, tmp_path):
    extra = {"small": pyarrow.array([1, None], pyarrow.int8()), "tags": [["a"], []], "day": ["2020-01-01", None]}
    table = pyarrow.table({"image": ["0.png", "1.png"], "caption": ["=1+1", "é\u2028\n"], **extra})
    pyarrow.parquet.write_table(table, "pairs.parquet")
    run("score pairs.parquet --output out.parquet")
    run("score pairs.parquet --output out.jsonl")
    assert pyarrow.parquet.read_table("out.parquet").drop_columns("score").equals(table)
    assert load("out.jsonl") == load("out.parquet")


def test_an_earlier_score_column_is_kept(run, load):
    save([row | {"score": "mine"} for row in ROWS])
    assert "kept as `previous_score`" in run("score pairs.csv --output out.csv").stderr
    assert load("out.csv")[0]["previous_score"] == "mine"


def test_formulas_stay_text_in_a_spreadsheet(run, tmp_path):
    captions = {"=1+1": "'=1+1", "@a": "'@a", "- a dog": "'- a dog", "+a": "'+a", "-1.5": "-1.5", "a=b": "a=b"}
    save([{"image": "0.png", "caption": caption} for caption in captions])
    run("score pairs.csv --output out.csv")
    with (tmp_path / "out.csv").open() as file:
        assert [row["caption"] for row in csv.DictReader(file)] == list(captions.values())


def test_bad_rows_are_kept_with_their_cause_unless_told_to_stop(run, load, scores, tmp_path):
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:70])
    bad = {
        "does not exist": {"image": "absent.png"},
        "cannot be read": {"image": "cut.png"},
        "limit is 5,000": {"caption": "a" * 5001},
        "is empty": {"image": ""},
        "--fetch-urls": {"image": "http://127.0.0.1/0.png"},
    }
    save([ROWS[0], *(ROWS[0] | change for change in bad.values()), ROWS[1]])
    result = run("score pairs.csv --output out.jsonl")
    assert result.exit_code == 3 and "5 of 7 rows failed" in result.stderr and "row 3: Photo" in result.stderr
    first, *failed, last = load("out.jsonl")
    assert [first["score"], last["score"]] == pytest.approx(scores[:2], abs=1e-5)
    assert all(row["score"] is None and cause in row["error"] for row, cause in zip(failed, bad, strict=True))

    for flag in ("--stop-on-error", "--strict"):
        result = run(f"score pairs.csv --output stopped.jsonl {flag}")
        assert result.exit_code == 1 and "row 3" in result.stderr and not (tmp_path / "stopped.jsonl").exists()
        assert ("--model strict" in result.stderr) == (flag == "--strict")


@pytest.mark.parametrize(
    "words",
    [
        "score pairs.csv --output out.csv",
        "filter pairs.csv --output out.csv --threshold 0",
        "rerank pairs.csv --output out.csv",
        "prune pairs.csv --output out.csv",
        "preferences pairs.csv --output out.parquet --margin 0",
        "compare pairs.csv other.csv --output out",
    ],
)
def test_a_job_with_missing_photos_writes_the_rest_and_has_a_status_of_its_own(run, tmp_path, words):
    save(ROWS, "other.csv")
    (tmp_path / "1.png").unlink()
    result = run(words)
    assert result.exit_code == 3 and "30% of the input failed" in result.stderr
    assert [path for path in tmp_path.glob("out*") if path.suffix != ".partial"]
    assert [run(f"{words} --max-failed {share}").exit_code for share in (0.29, 0.3)] == [3, 0]


def test_a_rerun_that_reads_less_keeps_the_earlier_table(run, load, tmp_path):
    words = "filter pairs.csv --output out.csv --threshold 0"
    run(words)
    (tmp_path / "1.png").unlink()
    result = run(words)
    assert result.exit_code == 3 and "Only 7 of 10 rows" in result.stderr and len(load("out.csv")) == 10
    result = run(f"{words} --max-failed 0.5")
    assert "Wrote 7 of 10" in result.stderr and "3 of 10 rows failed" in result.stderr and len(load("out.csv")) == 7


def test_urls_are_fetched_when_asked(run, load, scores, tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        save([ROWS[0] | {"image": f"http://127.0.0.1:{server.server_port}/{name}"} for name in ("0.png", "absent")])
        run("score pairs.csv --output out.jsonl --fetch-urls")
        server.shutdown()
    found, absent = load("out.jsonl")
    assert found["score"] == pytest.approx(scores[0], abs=1e-5) and "404" in absent["error"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("score pairs.csv --output pairs.csv", "must be different files"),
        ("score pairs.csv --output out.xlsx", "Cannot tell the format"),
        ("score absent.csv --output out.csv", "no table at"),
        ("score pairs.csv --output out.csv --caption-column alt", "no 'alt' column"),
        ("score pairs.csv --output out.csv --images elsewhere", "None of the 10 rows"),
        ("score . --output out.csv", "has no captions"),
        ("score pairs.csv --output out.csv --split test", "has no split 'test'"),
        ("score pairs.csv --output out.csv --where id=11", "no row whose `id` is '11'"),
        ("score pairs.csv", "either PAIRS and --output"),
        ("filter pairs.csv --output out.csv --threshold 0.5 --top-share 0.5", "only one of"),
        ("compare pairs.csv --output out", "two or more"),
    ],
)
def test_mistakes_get_a_message_and_no_output(run, tmp_path, words, message):
    result = run(words)
    assert result.exit_code == 1 and message in result.stderr and not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": "absent.png"}, "does not exist. Check the path. --images names the folder of the photos."),
        ({"image": "cut.png"}, "is not an image that Pillow reads. Replace or remove it."),
        ({"image": "7"}, "with the photos' folder."),
        ({"image": "x " * 1000}, "so it is no path. Check the column."),
        ({"caption": "a" * 5001}, "the limit is 5,000. Shorten it."),
    ],
)
def test_a_job_in_which_every_row_fails_ends_with_the_usual_cause(run, tmp_path, change, cause):
    (tmp_path / "cut.png").write_text("no photo")
    save([ROWS[0] | {"image": ""}, *(row | change for row in ROWS[:3])])
    last = run("score pairs.csv --output out.csv").stderr.splitlines()[-1]
    assert last.startswith("Error: None of the 4 rows could be scored. pairs.csv, row 3: ") and last.endswith(cause)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_an_output_of_uneven_rows_is_known_as_ours_again(run, load, tmp_path, kind):
    (tmp_path / "pairs.jsonl").write_text(f"{json.dumps(ROWS[0])}\n{json.dumps(ROWS[1] | {'late': 1})}")
    assert [run(f"score pairs.jsonl --output out.{kind}").exit_code for _ in range(2)] == [0, 0]
    assert list(load(f"out.{kind}")[0])[-2:] == ["late", "score"]


def test_an_interrupted_job_scores_only_what_is_left_or_changed(run, load, scores, monkeypatch, tmp_path):
    logits, calls = VQARReward.logits, []

    def interrupted_once(self, photos, captions):
        calls.append(captions)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return logits(self, photos, captions)

    monkeypatch.setattr(VQARReward, "logits", interrupted_once)
    save([ROWS[0] | {"caption": "a cat"}, *ROWS[1:]])
    assert run("score pairs.csv --output out.jsonl").exit_code != 0 and not (tmp_path / "out.jsonl").exists()
    save(ROWS)
    run("score pairs.csv --output out.jsonl")
    assert calls[3:] == [[row["caption"] for row in rows] for rows in (ROWS[:1], ROWS[8:])]
    assert [row["score"] for row in load("out.jsonl")] == pytest.approx(scores, abs=1e-5)


def test_ctrl_c_does_not_wait_for_a_download_that_hangs(run, monkeypatch):
    started, released, ended = (threading.Event() for _ in range(3))

    def hanging(url):
        started.set()
        released.wait(30)
        ended.set()
        return b""

    def interrupted(*_):
        started.wait(30)
        raise KeyboardInterrupt

    monkeypatch.setattr(scoring, "_download", hanging)
    monkeypatch.setattr(VQARReward, "logits", interrupted)
    save([*ROWS[:4], ROWS[4] | {"image": "http://127.0.0.1/0.png"}])
    assert run("score pairs.csv --output out.csv --fetch-urls").exit_code == 130
    assert started.is_set() and not ended.is_set()
    released.set()


def _score_as_one_of_two(folder, model):
    scoring.CHUNK_ROWS, logits, sizes = 4, VQARReward.logits, []
    VQARReward.logits = lambda self, photos, captions: sizes.append(len(photos)) or logits(self, photos, captions)
    try:
        app(f"score {folder}/pairs.csv --output {folder}/out.jsonl --model {model} --dtype float32".split())
    finally:
        state = PartialState()
        (folder / f"{state.process_index}.json").write_text(json.dumps([state.num_processes, sizes]))


def test_two_processes_share_the_rows_and_keep_their_order(load, scores, reward_folder, tmp_path):
    work = (_score_as_one_of_two, (tmp_path, reward_folder))
    launcher = multiprocessing.get_context("spawn").Process(target=debug_launcher, args=work)
    launcher.start()
    launcher.join()
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [[2, [4, 2]], [2, [4]]]
    assert [row["score"] for row in load("out.jsonl")] == pytest.approx(scores, abs=1e-5)


def test_a_process_with_nothing_left_to_do_may_wait_for_days(run):
    with mock.patch("accelerate.PartialState", wraps=PartialState) as joined:
        run("score pairs.csv --output out.csv")
    assert joined.call_args.kwargs["timeout"].days >= 7


def test_rerank_keeps_each_photos_best_row(run, load, scores):
    run("rerank pairs.csv --output out.csv")
    table = pd.DataFrame(ROWS).assign(score=scores)
    assert [row["id"] for row in load("out.csv")] == sorted(table.id[table.groupby("image").score.idxmax()])


@pytest.mark.parametrize("rule", ["--threshold 0.3", "--top-share 0.3", "--operating-point f2", ""])
def test_filter_divides_the_rows(run, load, scores, reward, rule):
    stored = reward.config.thresholds
    cut = {"--threshold 0.3": 0.3, "--top-share 0.3": np.sort(scores)[-3], "": stored["f1"]}.get(rule, stored["f2"])
    result = run(f"filter pairs.csv --output out.csv --rejected rest.parquet {rule}")
    ids = np.array([row["id"] for row in ROWS])
    assert [row["id"] for row in load("out.csv")] == ids[scores >= cut].tolist()
    assert [row["id"] for row in load("rest.parquet")] == ids[scores < cut].tolist()
    assert ("vqar-reward calibrate" in result.stderr) == ("0.3" not in rule)


def test_a_filter_that_keeps_nothing_still_writes_the_header(run, tmp_path):
    run("filter pairs.csv --output out.csv --threshold 1")
    assert (tmp_path / "out.csv").read_text() == "id,image,caption,note,score\n"


def test_the_gallery_marks_unsupported_claims_and_escapes_captions(run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "vqar_reward.VQARReward.verify", lambda _, __, claims, *___: [[*map(Verdict, *claims, [3, -3])]]
    )
    save([{"image": "0.png", "caption": "<i>A Red dog runs. A <b>blue cat sits."}])
    run("score pairs.csv --output out.csv --report page.html")
    expected = "&lt;i&gt;A Red dog runs. <mark>A &lt;b&gt;blue cat sits.</mark>"
    assert expected in (tmp_path / "page.html").read_text()


def test_compare_pairs_captioners_by_photo(run, scores, tmp_path):
    save(ROWS[:3], "first.csv")
    save([ROWS[4], ROWS[3], ROWS[6]], "second.csv")
    result = run("compare first.csv second.csv --output out")
    figures = json.loads((tmp_path / "out" / "metrics.json").read_text())
    expected = np.mean([scores[[3, 6]].mean() - scores[0], scores[4] - scores[1]])
    assert figures["captioners"]["second.csv"]["difference"]["value"] == pytest.approx(expected, abs=1e-5)
    assert figures["photos"] == 2 and "Left out 1 photos" in result.stderr
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {"metrics.json", "report.html"}


@pytest.mark.parametrize("name", ["metadata.csv", "scores.parquet"])
def test_an_output_cannot_become_part_of_its_input_folder(command, photo_folder, name):
    result = command("filter", photo_folder, "--output", photo_folder / name)
    assert result.exit_code == 1 and "part of the input folder" in result.stderr
