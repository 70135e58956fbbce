"""The gate: its guarantee, `route`, the votes that come back, and the server's routes. Every vote is scripted."""

import base64
import json
import logging
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
from prometheus_client.parser import text_string_to_metric_families
from scipy.special import expit
from scipy.stats import norm
from test_tally import row as claims_row
from typer.testing import CliRunner

from vqar_reward import InputError, Scorer, VQARReward, aggregate, calibrate, load_corpus, load_ratings
from vqar_reward.apps.serving.reward_server import make_app
from vqar_reward.cli import app
from vqar_reward.data.grade_labels import load_grades
from vqar_reward.data.images import Photo
from vqar_reward.data.labelled_claims import load_claims
from vqar_reward.data.ratings import one_caption_per_photo, photo_keys
from vqar_reward.data.store import Pair, Store
from vqar_reward.evaluation.gate_check import check_gate
from vqar_reward.fitting.calibration import calibrate_claims
from vqar_reward.fitting.stages import fit
from vqar_reward.fitting.train import train_grade, train_on_choices, train_verifier
from vqar_reward.reward.config import VQARConfig
from vqar_reward.scorers.gate import Gate
from vqar_reward.scorers.remote import Remote
from vqar_reward.scorers.scorer import Calibration
from vqar_reward.stats.risk_control import lowest_safe_threshold, samples_needed

GATE = Gate(threshold=0.8, max_bad_share=0.05, confidence=0.95, photos=100)
PHOTO = Photo(tiny.picture(0)).content()
ENCODED = base64.b64encode(PHOTO).decode()


class Told(Scorer):
    """A caption starts with its own logit, and its grade is its length."""

    fingerprint = "told"

    def __init__(self, gate=None):
        self.config = VQARConfig(gate=gate._asdict() if gate else {})

    def raw_logits(self, photos, captions, progress):
        return np.array([caption.split()[0] for caption in captions], np.float32)

    def raw_estimates(self, photos, captions, progress):
        return super().raw_estimates(photos, captions, progress)._replace(grade=np.float32(list(map(len, captions))))

    def baseline(self):
        return self

    @property
    def calibration(self):
        config = self.config
        gate = Gate(**config.gate) if config.gate else None
        return Calibration(config.logit_scale, config.logit_bias, config.thresholds, config.trained_photos, gate)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for seed in range(120):
        tiny.picture(1000 + seed).save(folder / f"{seed}.png")
    return [str(folder / f"{seed}.png") for seed in range(120)]


def rated(photos, logits, ratings, reason=""):
    captions = [f"{logit} points {row}" for row, logit in enumerate(logits)]
    return pd.DataFrame({"image": photos, "caption": captions, "rating": ratings, "review_reason": reason})


def good_and_bad(photos, good):
    bad = len(photos) - good
    return rated(photos, [2] * good + [-1] * bad, [1.0] * good + [0.5] * bad)


# The guarantee


@pytest.mark.parametrize(
    ("good", "bad_at", "expected"),
    [
        (58, [], None),  # 0.95 ** 58 is just over 0.05.
        (59, [], -58),
        (92, [0], None),
        (100, [99], -99),
        (400, [0, 1], -399),  # One sequence of tests from the top would end at these two.
        (400, range(200, 400), -203),  # 4 bad of 204 pass, and 5 of 205 do not.
    ],
)
def test_the_threshold_follows_the_exact_binomial_test(good, bad_at, expected):
    ranks = np.arange(good)
    assert lowest_safe_threshold(-ranks, np.isin(ranks, bad_at), 0.05, 0.95) == expected


def test_tied_scores_pass_or_fail_together():
    scores = np.repeat([1.0, 0.0], [80, 20])
    assert lowest_safe_threshold(scores, np.arange(100) >= 90, 0.05, 0.95) == 1
    assert lowest_safe_threshold(scores, np.arange(100) >= 70, 0.05, 0.95) is None


def test_the_number_of_samples_asked_for_is_enough_and_not_far_more():
    scores = -np.arange(20.0)
    needed = samples_needed(scores, scores <= -10, 0.05, 0.95)
    ranks = np.arange(needed)
    assert 2 * 59 <= needed < 2 * 90 and lowest_safe_threshold(-ranks, ranks >= needed // 2, 0.05, 0.95) is not None
    assert samples_needed(scores, scores % 2 == 0, 0.05, 0.95) is None


def test_the_promise_holds_where_a_photos_captions_go_wrong_together(monkeypatch):
    """The same test fails a gate that takes every caption for independent."""
    monkeypatch.setattr("vqar_reward.data.ratings.photo_keys", lambda ratings: ratings.image)
    size, captions, limit, confidence = 200, 6, 0.15, 0.9
    table = pd.DataFrame({"image": np.arange(size).repeat(captions), "caption": list("abcdef") * size})
    drawn = one_caption_per_photo(table).index.to_numpy()
    grid = np.linspace(-5, 5, 2001)
    density = norm.pdf(grid)
    bad_shares = (density * expit(-2 * grid - 1))[::-1].cumsum()[::-1] / density[::-1].cumsum()[::-1]

    rng = np.random.default_rng(0)
    thresholds = []
    for _ in range(500):
        scores = 0.8 * rng.normal(size=(size, 1)) + 0.6 * rng.normal(size=(size, captions))
        bad = (rng.random((size, 1)) < expit(-2 * scores - 1)).ravel()
        samples = drawn, table.index
        thresholds.append([lowest_safe_threshold(scores.ravel()[at], bad[at], limit, confidence) for at in samples])
    thresholds = np.array(thresholds, float)
    broken, naively_broken = (np.interp(thresholds, grid, bad_shares) > limit).mean(0)
    assert broken <= 1 - confidence < naively_broken
    assert np.nan_to_num(norm.sf(thresholds[:, 0])).mean() > 0.5 * norm.sf(grid[bad_shares <= limit][0])


# Setting it


def test_calibrate_stores_a_gate_that_passes_the_good_captions(photos):
    ratings = good_and_bad(photos, 100)
    reward = Told()
    figures = calibrate(reward, ratings, max_bad_share=0.05)
    assert reward.gate()[1:] == (0.05, 0.95, 120) and (figures["gate_passed"], figures["gate_bad"]) == (100, 0)
    passes = reward.score(ratings.image, ratings.caption) >= reward.gate().threshold
    assert passes.tolist() == [True] * 100 + [False] * 20


def test_a_gate_needs_no_ten_rejected_captions(photos):
    calibrate(reward := Told(), good_and_bad(photos, 117), max_bad_share=0.05)
    assert reward.gate().photos == 120 and reward.config.thresholds == {}


def test_many_captions_of_few_photos_store_nothing(photos):
    ratings = pd.concat([good_and_bad(photos[:40], 30)] * 20, ignore_index=True)
    ratings["caption"] += ratings.index.astype(str)
    reward = Told(GATE)
    before = reward.config.to_dict()
    with pytest.raises(InputError, match=r"The 40 photos.*about 8\d such photos"):
        calibrate(reward, ratings, max_bad_share=0.05)
    assert reward.config.to_dict() == before


def test_photos_that_the_reward_has_met_set_no_gate(photos):
    ratings = good_and_bad(photos, 100)
    calibrate(reward := Told(), ratings[50:])
    with pytest.raises(InputError, match="The 50 photos"):
        calibrate(reward, ratings, max_bad_share=0.05)
    with pytest.raises(InputError, match="have none"):
        calibrate(reward, ratings[50:], max_bad_share=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-bad-share", 5], "such as 0.05"),
        (["--max-bad-share", 0], "such as 0.05"),
        (["--max-bad-share", 0.05, "--confidence", 95], "such as 0.95"),
        (["--confidence", 0.9], "Pass --max-bad-share too"),
        (["--max-bad-share", 0.01], "Nothing is stored"),
    ],
)
def test_the_command_stores_nothing_that_it_cannot_promise(
    command, reward_folder, other_ratings, tmp_path, flags, message
):
    output = tmp_path / "new"
    result = command("calibrate", "--ratings", other_ratings, "--model", reward_folder, "--output", output, *flags)
    assert result.exit_code == 1 and message in result.stderr and not output.exists()


def test_a_saved_gate_holds_only_for_the_scores_that_it_was_set_on(command, reward_folder, other_ratings, tmp_path):
    words = "--ratings", other_ratings, "--model", reward_folder, "--output", tmp_path / "gated"
    result = command("calibrate", *words, "--max-bad-share", 0.6, "--confidence", 0.8)
    gated = VQARReward.from_pretrained(tmp_path / "gated", dtype="float32")
    assert gated.gate().promise in result.stdout and gated.gate()[1:] == (0.6, 0.8, 40)
    assert "With 80% confidence, at most 60%" in (tmp_path / "gated" / "README.md").read_text()
    assert gated.without_form().calibration.gate is gated.baseline().calibration.gate is None
    gated.frozen.skips_padding = True
    assert gated.calibration.gate is None


def test_a_view_without_form_sets_no_gate_on_its_reward(reward, other_ratings):
    with pytest.raises(InputError, match="with its form critic"):
        calibrate(reward.without_form(), load_ratings(other_ratings), max_bad_share=0.7, confidence=0.8)
    assert reward.calibration.gate is None


def test_calibrating_or_training_again_removes_the_gate(reward, other_ratings, quick, monkeypatch, reward_folder):
    monkeypatch.setattr("vqar_reward.reward.checkpoint.PACKAGED", reward_folder)
    reward.config.gate = GATE._asdict()
    ratings = load_ratings(other_ratings)
    settings = replace(quick, epochs=0)
    choices = ratings[::15].assign(rival="a cat", share=1.0)
    assert fit(reward, load_corpus(other_ratings), settings).calibration.gate is None
    assert train_on_choices(choices, reward, settings).calibration.gate is None
    assert reward.gate() == GATE
    calibrate(reward, ratings)
    assert reward.calibration.gate is None


def test_teaching_the_verifier_or_the_grade_removes_the_gate(labels_file, tmp_path, monkeypatch):
    released = Path(__file__).with_name("released") / "strict"
    monkeypatch.setattr("vqar_reward.reward.checkpoint.PACKAGED_STRICT", released)
    monkeypatch.setattr("vqar_reward.fitting.stages.fit_to_labels", lambda *_: None)  # It takes long.
    rows = [row for seed in range(400, 425) for row in claims_row(seed, tiny.save_scene(seed, tmp_path))]
    (tmp_path / "claims.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    claims = load_claims(tmp_path / "claims.jsonl")
    strict = VQARReward.from_pretrained(released, dtype="float32")
    strict.config.gate = GATE._asdict()
    assert train_grade(load_grades(labels_file)[:20], strict).calibration.gate is None
    taught = train_verifier(claims, strict)
    assert taught.calibration.gate is None and strict.gate() == GATE
    taught.config.update({"gate": GATE._asdict(), "trained_photos": []})
    calibrate_claims(taught, claims)
    assert taught.calibration.gate is None


# Routing, and the votes that come back


@pytest.fixture
def route(command, monkeypatch):
    def run(*words, gate=GATE):
        monkeypatch.setattr("vqar_reward.load_reward", lambda *_, **__: Told(gate))
        return command(*words)

    return run


@pytest.fixture
def rate(monkeypatch):
    """Queue the files, and then say yes to all."""
    listener = SimpleNamespace(run=lambda: None)
    monkeypatch.setattr("vqar_reward.apps.rating.rating_server.make_server", lambda *_: listener)

    def run(votes, *words):
        result = CliRunner().invoke(app, list(map(str, ["rate", "--output", votes, *words])))
        while not result.exit_code and (ticket := Store(votes).turn("script", 1).ticket):
            Store(votes).vote(ticket, "yes")
        return result

    return run


@pytest.fixture
def pairs(photos):
    """Beside the photos, which it names by relative paths. The logits stand for publish, review and reject."""
    path = Path(photos[0]).with_name("pairs.csv")
    rows = [(f"{row}.png", f"{logit} points", "bus 7") for row, logit in enumerate([3] * 30 + [0] * 5 + [-3] * 5)]
    pd.DataFrame(rows, columns=["image", "caption", "route"]).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_the_reason_for_review_goes_through_rate_and_aggregate(route, rate, pairs, tmp_path, suffix):
    routed = tmp_path / f"routed.{suffix}"
    assert route("route", pairs, "--output", routed, "--spot-check-share", 0.3).exit_code == 0
    read = {"csv": pd.read_csv, "jsonl": lambda path: pd.read_json(path, lines=True), "parquet": pd.read_parquet}
    table = read[suffix](routed)
    assert table[["image", "previous_route"]].values.tolist() == pd.read_csv(pairs)[["image", "route"]].values.tolist()
    decisions = list(zip(table.route, table.review_reason.fillna(""), strict=True))
    assert set(decisions[:30]) == {("publish", ""), ("review", "spot_check")}
    assert decisions[30:] == [("review", "doubtful")] * 5 + [("reject", "")] * 5

    votes = tmp_path / "votes.sqlite"
    assert rate(votes, routed).exit_code == 0
    aggregate(votes, tmp_path / "rated")
    reviewed = table[table.route == "review"]
    for source in (votes, tmp_path / "rated" / "all.jsonl", tmp_path / "rated" / "votes.csv"):
        ratings = load_ratings(source)
        reasons = {Path(row.image).name: row.review_reason for row in ratings.itertuples()}
        assert reasons == dict(zip(reviewed.image, reviewed.review_reason, strict=True))
        with pytest.raises(InputError, match="need a random sample"):
            calibrate(Told(), ratings)


def test_a_failed_row_is_never_published_and_a_second_run_agrees(route, pairs, tmp_path):
    broken = tmp_path / "broken.csv"
    broken.write_text(pairs.read_text() + "absent.png,3 points,\n")
    words = "route", broken, "--images", pairs.parent, "--reject-below", 0.6, "--spot-check-share", 0.5, "--output"
    assert [route(*words, tmp_path / name).exit_code for name in ("first.csv", "second.csv")] == [3, 3]
    table = pd.read_csv(tmp_path / "first.csv")
    assert table.route[30:].tolist() == ["reject"] * 11 and "absent.png" in table.error[40]
    assert (tmp_path / "first.csv").read_text() == (tmp_path / "second.csv").read_text()


def test_route_needs_a_gate(route, pairs, tmp_path):
    result = route("route", pairs, "--output", tmp_path / "routed.csv", gate=None)
    assert "calibrate --max-bad-share" in result.stderr and not (tmp_path / "routed.csv").exists()


def test_a_random_sample_neither_gains_nor_loses_pairs_by_route(route, rate, pairs, tmp_path):
    routed = tmp_path / "routed.csv"
    route("route", pairs, "--output", routed)
    rate(tmp_path / "sample.sqlite", pairs)
    rate(tmp_path / "sample.sqlite", routed)
    rate(tmp_path / "both.sqlite", routed, pairs)
    for name in ("sample.sqlite", "both.sqlite"):
        assert load_ratings(tmp_path / name).review_reason.tolist() == [""] * 40
    rate(tmp_path / "review.sqlite", routed)
    assert "needs a file of its own" in rate(tmp_path / "review.sqlite", pairs).output
    assert "needs a random sample" in rate(tmp_path / "marks.sqlite", routed, "--task", "claims").output


def test_votes_typed_into_a_routed_table_are_no_random_sample(tmp_path):
    table = tmp_path / "typed.csv"
    table.write_text("image,caption,Route,vote\n0.png,a,Review,yes\n0.png,b,publish,yes\n0.png,c,bus 7,no\n")
    assert load_ratings(table).review_reason.tolist() == ["doubtful", "decided", ""]
    table.write_text("image,caption,Review Reason,vote\n0.png,a,odd,yes\n")
    with pytest.raises(InputError, match="row 2: `review_reason` is 'odd'"):
        load_ratings(table)


def test_pairs_that_were_put_first_are_a_random_sample_once_all_have_a_vote(tmp_path):
    store = Store(tmp_path / "votes.sqlite", create=True)
    store.add(Pair(tmp_path / "0.png", text, "", place, review_reason="uncertain") for place, text in enumerate("ab"))
    for expected in (["uncertain"], ["", ""]):
        store.vote(store.turn("script", 1).ticket, "yes")
        assert load_ratings(store.path).review_reason.tolist() == expected


def test_doubtful_votes_move_no_threshold(photos):
    sample = rated(photos[:100], np.linspace(-2, 4, 100), np.arange(100) > 25).astype({"rating": float})
    doubtful = rated(photos[100:], [3] * 20, 0.0, "doubtful")
    calibrate(alone := Told(), sample, max_bad_share=0.1)
    calibrate(mixed := Told(), pd.concat([sample, doubtful]), max_bad_share=0.1)
    assert mixed.config.to_dict() == alone.config.to_dict()


def test_doubtful_votes_train_a_reward_that_gets_no_thresholds(reward, ratings, quick, tmp_path, caplog):
    table = pd.read_csv(ratings).assign(review_reason="doubtful")
    table.to_csv(tmp_path / "reviewed.csv", index=False)
    corpus = load_corpus(tmp_path / "reviewed.csv", ratings.parent)
    with caplog.at_level(logging.WARNING):
        trained = fit(reward, corpus, replace(quick, epochs=1))
    assert trained.config.thresholds == {} != reward.config.thresholds and "in a random sample" in caplog.text
    assert not np.allclose(trained.logits(PHOTO, "a dog"), reward.logits(PHOTO, "a dog"))


def test_training_keeps_its_order_though_doubtful_votes_fall_with_the_score(photos):
    doubtful = rated(photos[:20], np.linspace(0, 1, 20), [1.0] * 10 + [0.0] * 10, "doubtful")
    calibrate(reward := Told(), doubtful, needs_thresholds=False)
    assert reward.config.logit_scale > 0 and set(reward.config.trained_photos) == set(photo_keys(doubtful))


@pytest.mark.parametrize(
    ("bad", "holds", "status", "words"), [(1, True, 0, "holds"), (5, None, 0, "neither"), (10, False, 4, "broken")]
)
def test_spot_checks_alone_tell_whether_the_promise_holds(route, photos, tmp_path, bad, holds, status, words):
    spot_checks = rated(photos[:100], [3] * 100, [0.0] * bad + [1.0] * (100 - bad), "spot_check")
    ratings = pd.concat([spot_checks, rated(photos[100:], [3] * 20, 0.0, "doubtful")])
    found = check_gate(Told(GATE), ratings)
    assert (found.captions, found.bad, found.holds) == (100, bad, holds)
    ratings.to_csv(tmp_path / "votes.csv", index=False)
    result = route("check-gate", "--ratings", tmp_path / "votes.csv", "--model", "told")
    assert result.exit_code == status and words in result.stdout


# Abstaining, here and on a server


def test_the_gate_meets_only_the_best_candidate():
    captions = ["3 is longest", "0 short", "3 short", "0 is longest"]
    choices = Told(GATE).rerank([PHOTO] * 2, captions, gate=True)
    assert [choice["caption"] for choice in choices] == ["3 is longest", None]
    with pytest.raises(InputError, match="either threshold or gate"):
        Told(GATE).rerank([PHOTO] * 2, captions, gate=True, threshold=0.5)


@pytest.mark.parametrize(("threshold", "abstains"), [(0.0, False), (1.0, True)])
def test_best_captions_abstains_by_the_gate(reward, threshold, abstains):
    with pytest.raises(InputError, match="There is no gate"):
        reward.best_captions(None, None, PHOTO, gate=True)
    reward.config.gate = GATE._replace(threshold=threshold)._asdict()
    (choice,) = reward.best_captions(*tiny.make(tiny.blip), PHOTO, 2, gate=True, max_new_tokens=4)
    assert (choice["caption"] is None) == abstains


@pytest.mark.parametrize("gate", [False, True])
def test_the_server_reranks_as_the_reward_does(gate):
    groups = [["3 is longest", "0 short"], ["3 short", "0 is longest"]]
    client = make_app(Told(GATE)).test_client()
    body = {"images": [ENCODED, 0, "no photo"], "captions": [*groups, ["3"]], "gate": gate}
    found = client.post("/rerank", json=body).json
    expected = Told(GATE).rerank([PHOTO] * 2, groups[0] + groups[1], gate=gate)
    assert found["choices"] == [*expected, None] and "base64" in found["errors"][2]
    found = client.post("/rerank", json={"images": [ENCODED], "captions": groups[0], "gate": gate}).json
    assert found["choices"] == expected[:1]


def test_the_server_gates_and_counts_what_it_did():
    client = make_app(Told(GATE)).test_client()
    body = {"images": [ENCODED], "captions": ["3", "0", "-3", None]}
    found = client.post("/gate", json=body | {"spot_check_share": 0}).json
    assert found["routes"] == ["publish", "review", "reject", None] and found["errors"][3]
    found = client.post("/gate", json=body | {"spot_check_share": 1, "reject_below": 0}).json
    assert found["review_reasons"] == ["spot_check", "doubtful", "doubtful", None]
    client.get("/some/other/path")

    families = text_string_to_metric_families(client.get("/metrics").text)
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    expected = {
        ("vqar_requests_total", "/gate", "200"): 2,
        ("vqar_requests_total", "other", "404"): 1,
        ("vqar_request_seconds_count", "/gate"): 2,
        ("vqar_pairs_total", "done"): 6,
        ("vqar_pairs_total", "failed"): 2,
        ("vqar_gate_decisions_total", "doubtful", "review"): 3,
        ("vqar_gate_scores_bucket", "0.1"): 2,
        ("vqar_waiting_pairs",): 0,
    }
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("path", "more", "status"),
    [
        ("/gate", {"form": False}, 400),
        ("/gate", {"spot_check_share": 5}, 400),
        ("/rerank", {"form": False, "gate": True}, 400),
        ("/rerank", {"captions": [[]]}, 400),
        ("/rerank", {"captions": [["a dog"] * 1025]}, 413),
    ],
)
def test_the_server_refuses_what_it_cannot_gate_or_rerank(reward, path, more, status):
    reward.config.gate = GATE._asdict()
    response = make_app(reward).test_client().post(path, json={"images": [ENCODED], "captions": ["a dog"]} | more)
    assert response.status_code == status and response.json["error"]


def test_the_metrics_need_the_token():
    client = make_app(Told(), "a-token-for-the-tests").test_client()
    assert client.get("/metrics").status_code == 401
    assert 'status="401"' in client.get("/metrics", headers={"Authorization": "Bearer a-token-for-the-tests"}).text


def test_a_client_has_its_servers_gate(monkeypatch):
    about = json.loads(make_app(Told(GATE)).test_client().get("/reward").text)
    monkeypatch.setattr(Remote, "_call", lambda *_: about)
    client = Remote("http://127.0.0.1", Told)
    assert client.gate() == GATE and client.without_form().calibration.gate is None
