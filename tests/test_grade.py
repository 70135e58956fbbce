"""The grade. Its toy reader counts a sentence about what the photo shows as two facts, and dislikes filler."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from conftest import FILLER, flags, labelled
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from test_serving import ENCODED, post, serve  # noqa: F401

from vqar_reward import InputError, VQARReward, load_grades, load_ratings, load_reward
from vqar_reward.claims.splitting import split_claims
from vqar_reward.claims.verdicts import Verdict
from vqar_reward.data.splits import split_of
from vqar_reward.evaluation import ordering
from vqar_reward.fitting.fit_grade import fit_to_preferences
from vqar_reward.fitting.fit_studies import correct_heads
from vqar_reward.reward.form_critic import _prose
from vqar_reward.reward.grade_evidence import WordCounts, telling_part
from vqar_reward.stats.bradley_terry import fit_bradley_terry
from vqar_reward.stats.ridge import ridge_correction
from vqar_trainers import best_of_n, grpo

TRUE, FALSE = "A horse runs.", "A bird sits."  # of `PHOTO`
PHOTO = tiny.scene(501)
CAPTIONS = [f"{TRUE} {FILLER}", FALSE, TRUE, f"{TRUE} A green dog."]


@pytest.fixture(scope="module", autouse=True)
def tiny_packaged(reward_folder, strict_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vqar_reward.reward.checkpoint.PACKAGED", reward_folder)
        patch.setattr("vqar_reward.reward.checkpoint.PACKAGED_STRICT", strict_folder)
        yield


@pytest.fixture
def graded(graded_folder):
    return VQARReward.from_pretrained(graded_folder, dtype="float32")


def test_filler_and_repeats_earn_nothing_and_a_falsehood_counts_wherever_it_stands():
    caption = "A red dog runs. It is lovely. The hound is red. The dog bites a ball."
    found = [Verdict(claim, logit(0.75)) for claim in split_claims(caption)]
    found[1:3] = found[1]._replace(vague=0.9), found[2]._replace(repeats=0.9, doubts=(0, 0, 0, 0.5))
    told = telling_part(caption, found)
    assert told.text == "a red dog runs. the dog bites a ball" and told.new_words == "red dog runs bites ball".split()
    assert told.counts == pytest.approx(WordCounts(16, 7, 5, 1, 0.75 * 5, 0.5, 0.25 * 4))


def test_only_a_short_heading_escapes_the_form_critic():
    caption = "**The Scene:**\n- **Sky:** It is blue.\n\nthe the grass ball ball of:"
    assert _prose(caption) == ["it is blue", "the the grass ball ball of"]


def test_the_ridge_regression_solves_its_normal_equations():
    rng = np.random.default_rng(0)
    features, targets, weights, penalties = (
        rng.normal(size=(30, 4)),
        rng.normal(size=(30, 3)),
        rng.random(30),
        rng.random(4),
    )
    weighted = features.T * weights
    expected = np.linalg.solve(weighted @ features + np.diag(penalties), weighted @ targets)
    np.testing.assert_allclose(ridge_correction(features, targets, weights, penalties), expected)


def test_the_preference_model_is_a_logistic_regression_that_keeps_its_signs():
    rng = np.random.default_rng(0)
    differences, weights = rng.normal(size=(200, 3)), rng.random(200)
    won = (differences @ [1, -1, 2] + rng.normal(size=200) > 0).astype(float)

    def fitted(signs):
        return fit_bradley_terry(differences, won, weights, np.zeros(3), np.full(3, 4.0), np.array(signs))

    def by_scikit_learn(columns):
        model = LogisticRegression(C=1 / 4, fit_intercept=False, tol=1e-10)
        return model.fit(differences[:, columns], won, weights).coef_[0]

    np.testing.assert_allclose(fitted([1, 0, 0]), by_scikit_learn([0, 1, 2]), atol=1e-4)
    np.testing.assert_allclose(fitted([0, 0, -1]), [*by_scikit_learn([0, 1]), 0], atol=1e-4)


def test_readers_who_like_errors_cannot_make_them_pay_and_large_tables_are_sampled(graded, tmp_path, monkeypatch):
    monkeypatch.setattr("vqar_reward.fitting.fit_grade.MOST_CAPTIONS", 100)
    rows = [
        {"image": str(tmp_path / tiny.save_scene(seed, tmp_path)), "caption": f"A {animal} runs.", "rating": rating}
        for seed in range(600, 680)
        for rating, animal in enumerate(tiny.shown_and_absent(seed))
    ]
    spreads = graded.grade.spreads.clone()
    fit_to_preferences(graded, ordering.from_ratings(pd.DataFrame(rows)))
    assert (graded.by_claims(2).logits(PHOTO, FALSE) <= graded.grades(PHOTO, FALSE)).all()
    assert (graded.grade.spreads >= spreads).all()


def test_a_sentence_that_the_token_limit_cut_neither_earns_nor_hides_anything(graded):
    reward = graded.as_trl_reward(token_limit=9)
    cut = [f"{TRUE} A green dog", f"{TRUE} A bird sits"]
    more, false = reward(completions=cut, image=[PHOTO] * 2, completion_ids=[[0] * 9] * 2)
    (whole,) = graded.grades(PHOTO, TRUE)
    assert more == pytest.approx(whole, abs=1e-3) and false < whole - 0.5


def test_it_estimates_the_labelled_counts_and_grades_of_an_unseen_photo(graded, strict):
    found = graded.aspects(PHOTO, CAPTIONS)
    assert list(found) == ["score", "grade", "true_facts", "false_facts", "fluency"]
    np.testing.assert_allclose(found["true_facts"], [2, 0, 2, 4], atol=1)
    np.testing.assert_allclose(found["false_facts"], [0, 2, 0, 0], atol=1)
    assert found["grade"].argsort().tolist() == [1, 0, 2, 3]
    np.testing.assert_allclose(found["score"], strict.score(PHOTO, CAPTIONS), atol=1e-6)


def test_a_grade_depends_on_its_own_pair_alone_and_no_pairs_give_no_aspects(graded):
    captions = [*CAPTIONS, "", "7", TRUE.upper()]
    alone = [graded.aspects(PHOTO, caption)["grade"][0] for caption in captions]
    np.testing.assert_allclose(graded.aspects(PHOTO, captions * 12)["grade"], alone * 12, atol=1e-3)
    assert [len(values) for values in graded.aspects([], []).values()] == [0] * 5


def test_every_way_to_choose_goes_by_the_grade(graded):
    grades, scores = (graded.aspects(PHOTO, CAPTIONS)[name] for name in ("grade", "score"))
    ranked, (choice,) = graded.rank(PHOTO, CAPTIONS), graded.rerank([PHOTO], CAPTIONS)
    for rows in (ranked, choice["candidates"]):
        assert [(row["index"], row["grade"], row["score"]) for row in rows] == [
            (at, grades[at], scores[at]) for at in (3, 2, 0, 1)
        ]
    assert graded.as_trl_reward()(completions=CAPTIONS, image=[PHOTO] * 4) == pytest.approx(grades)
    np.testing.assert_allclose(graded.by_claims().logits(PHOTO, CAPTIONS), grades)
    assert (graded.by_claims().score(PHOTO, CAPTIONS) > 0.5).tolist() == (grades > 5.5).tolist()


def test_a_higher_cost_falls_on_the_false_caption(graded):
    free, usual, double = (graded.by_claims(cost).logits(PHOTO, [TRUE, FALSE]) for cost in (0, 1, 2))
    np.testing.assert_allclose(double - usual, usual - free, atol=1e-4)
    assert (usual - double)[1] > (usual - double)[0] + 0.5


def test_commands_choose_by_the_grade_and_report_facts(command, graded_folder, graded, tmp_path):
    PHOTO.save(tmp_path / "a.png")
    for name, captions in {"all.csv": CAPTIONS, "best.csv": CAPTIONS[3:]}.items():
        pd.DataFrame({"image": "a.png", "caption": captions}).to_csv(tmp_path / name, index=False)
    pairs, model, estimates = tmp_path / "all.csv", ["--model", graded_folder], graded.estimates(PHOTO, CAPTIONS)
    command("rerank", pairs, "--output", tmp_path / "chosen.csv", *model)
    (row,) = pd.read_csv(tmp_path / "chosen.csv").itertuples()
    assert (row.caption, row.grade) == (CAPTIONS[3], pytest.approx(estimates.grade[3], abs=1e-3))
    command("preferences", pairs, "--output", tmp_path / "pairs.parquet", *model)
    (row,) = pd.read_parquet(tmp_path / "pairs.parquet").itertuples()
    assert (row.chosen[0]["content"], row.margin) == (CAPTIONS[3], pytest.approx(np.ptp(estimates.grade), abs=1e-3))
    command("filter", pairs, "--by-claims", "--threshold", 0.5, "--output", tmp_path / "kept.csv", *model)
    assert pd.read_csv(tmp_path / "kept.csv").caption.tolist() == np.array(CAPTIONS)[estimates.grade > 5.5].tolist()

    assert "true facts" in command("check", pairs, "--output", tmp_path / "checked", *model).output
    checked = json.loads((tmp_path / "checked" / "metrics.json").read_text())
    for name in ("true_facts", "false_facts", "filler"):
        assert checked[name] == pytest.approx(getattr(estimates, name).mean(), abs=1e-3)
    said = command("compare", pairs, tmp_path / "best.csv", "--output", tmp_path / "compared", *model).output
    assert f"best.csv tells {estimates.true_facts[3]:.2f} true facts" in said and "Filler is" in said


def test_a_server_gives_the_grade_on_its_reward_routes(serve, graded):  # noqa: F811
    address, expected = serve(graded).address, graded.aspects(PHOTO, CAPTIONS)
    client = load_reward(address)
    for name, values in client.aspects(PHOTO, CAPTIONS).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-3)
    cautious = [scorer.by_claims(3).score(PHOTO, CAPTIONS) for scorer in (client, graded)]
    np.testing.assert_allclose(*cautious, atol=1e-3)
    _, answer = post(f"{address}/get_reward", {"query": [f"Say. {TRUE}"], "prompts": ["Say."], "labels": [ENCODED]})
    assert answer["rewards"] == pytest.approx(graded.grades(tiny.picture(0), TRUE), abs=1e-3)
    assert post(f"{address}/grade", {"images": [ENCODED], "captions": [TRUE], "false_claim_cost": -1})[0] == 400


def test_every_recipe_trains_on_the_strict_grade_with_no_flag(
    run_with_report, run_settings, graded_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("vqar_reward.reward.checkpoint.PACKAGED_STRICT", graded_folder)
    given = run_settings | {"reward_name_or_path": None, "max_steps": 2}
    run_with_report(**given)
    assert "True facts" in (tmp_path / "run" / "report.html").read_text()
    monkeypatch.setattr("vqar_trainers.monitor.callback.write_run_report", lambda *_: None)
    best_of_n.main(flags(**given | {"output_dir": tmp_path / "best"}))
    grpo.main(flags(**given | {"output_dir": tmp_path / "grpo", "per_device_train_batch_size": 3}))
    for name in ("run", "best", "grpo"):
        last = json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1])
        assert last["eval_reward"] == pytest.approx(last["eval_grade"], abs=1e-3) and last["eval_true_facts"] >= 0
        assert "the grade of the strict reward" in (tmp_path / name / "README.md").read_text()
    assert torch.load(tmp_path / "run" / "training_args.bin", weights_only=False).reward_weights == [1, 10, 0, 0]


@pytest.mark.parametrize("form", ["grades", "votes", "choices"])
def test_train_refits_the_grade_to_readers_who_want_short_captions(form, command, graded_folder, tmp_path):
    short, long = TRUE, CAPTIONS[3]
    rows = {
        "grades": [{"caption": short, "rating": 0.9}, {"caption": long, "rating": 0.2}],
        "votes": [{"caption": short, "vote": "yes"}, {"caption": long, "vote": "no"}],
        "choices": [{"caption": long, "rival": short, "vote": "rival"}],
    }[form]
    photos = [tiny.save_scene(seed, tmp_path) for seed in range(600, 680)]
    pd.DataFrame([{"image": photo} | row for photo in photos for row in rows]).to_csv(tmp_path / "in.csv", index=False)
    flag = "--choices" if form == "choices" else "--ratings"
    said = command("train", flag, tmp_path / "in.csv", "--model", graded_folder, "--output", tmp_path / "new").output
    before, after = (
        VQARReward.from_pretrained(folder, dtype="float32") for folder in (graded_folder, tmp_path / "new")
    )
    assert [reward.rank(PHOTO, [short, long])[0]["caption"] for reward in (before, after)] == [long, short]
    assert f"orders 100.0% of {sum(split_of(name) == 'test' for name in photos)} test pairs" in said
    assert (
        "It beats the starting reward" in said and "the packaged reward, which has" in said and "cosine, which" in said
    )


def test_photos_with_one_caption_each_are_compared_with_each_other():
    ratings = pd.DataFrame({"image": [*"aabcdefgh"], "caption": [*"012345678"], "rating": np.arange(9) / 8})
    pairs = ordering.from_ratings(ratings)
    assert (pairs.caption > pairs.rival).all() and {*pairs.caption, *pairs.rival} == {*"012345678"}
    assert pairs[(pairs.image == "a") | (pairs.rival_image == "a")].caption.tolist() == ["1"]


def test_train_reads_graded_captions_and_never_learns_from_their_test_split(
    command, labels_file, reward_folder, tmp_path
):
    said = command("train", "--grades", labels_file, "--model", reward_folder, "--output", tmp_path / "new").output
    new, labels = VQARReward.from_pretrained(tmp_path / "new", dtype="float32"), load_grades(labels_file)
    start = VQARReward.from_pretrained(reward_folder)
    assert (
        len(new.config.trained_photos) - len(start.config.trained_photos)
        == labels.image[labels.split != "test"].nunique()
    )
    assert "It beats cosine" in said and "**model-labelled**" in (tmp_path / "new" / "README.md").read_text()
    assert new.grades(PHOTO, TRUE) > new.grades(PHOTO, f"{TRUE} {FILLER}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filler": 20}, "row 1: `filler` is 20. It must be a number from 0 to 1"),
        ({"grade": None}, "`grade` is None"),
        ({"added": "joke", "before": "A dog."}, "`added` as one of"),
        ({"image": "gone.png"}, "--grade-images"),
        ({"format_version": 2}, "Upgrade"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(change, message, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps(next(labelled(0, tiny.save_scene(0, tmp_path))) | change))
    with pytest.raises(InputError, match=message):
        load_grades(tmp_path / "in.jsonl")


def test_studies_on_other_scales_correct_the_heads(reward, ratings, other_ratings):
    """Both studies like a longer caption, though one is far harsher."""
    captions = ["a dog runs", "a red dog runs on the green grass"]
    studies = pd.DataFrame(
        {"image": str(other_ratings.with_name(f"{seed}.png")), "caption": caption, "set": name, "rating": rating}
        for name, (seeds, grades) in {"kind": (range(100, 120), (0.6, 1)), "harsh": (range(120, 140), (0, 0.4))}.items()
        for seed in seeds
        for caption, rating in zip(captions, grades, strict=True)
    )
    own = load_ratings(ratings)[:300]
    before = np.diff(reward.logits(PHOTO, captions)), reward.score(own.image, own.caption).mean()
    correct_heads(reward, studies, own)
    assert np.diff(reward.logits(PHOTO, captions)) > before[0] + 0.3
    assert reward.score(own.image, own.caption).mean() == pytest.approx(before[1], abs=0.05)
