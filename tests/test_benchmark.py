"""`benchmark`, on small made-up copies of the public sets. A caption ends in the logit that `Reader` gives it."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
from scipy import stats
from scipy.io import savemat
from sklearn.metrics import roc_auc_score

from vqar_reward import InputError, Scorer, benchmark
from vqar_reward.apps.benchmarking.compare_scorers import read_sets
from vqar_reward.apps.benchmarking.public_sets import SETS
from vqar_reward.data.images import Photo
from vqar_reward.data.sources import Source
from vqar_reward.data.splits import split_of
from vqar_reward.scorers.scorer import Calibration

NAMES = [f"{seed}.png" for seed in range(300, 312)]
GRADES, LOGITS = np.random.default_rng(0).integers(1, 5, (2, 12, 3)).tolist()
ROWS = [(name, grade, logit) for name, *own in zip(NAMES, GRADES, LOGITS, strict=True) for grade, logit in zip(*own)]  # noqa: B905
ALL_GRADES, ALL_LOGITS = np.ravel(GRADES), np.ravel(LOGITS)


class Reader(Scorer):
    fingerprint = "reader"

    def __init__(self, sign=1, trained_on=()):
        self.sign, self.trained_on, self.seen = sign, trained_on, []

    @property
    def calibration(self):
        return Calibration(trained_photos=self.trained_on)

    def raw_logits(self, photos, captions, progress):
        self.seen.append({(photo.key, caption) for photo, caption in zip(photos, captions, strict=True)})
        return np.array([self.sign * float(caption.split()[-1]) for caption in captions])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [content] if path.suffix == ".json" else content
    path.write_text("\n".join(line if path.suffix == ".txt" else json.dumps(line) for line in lines))


@pytest.fixture
def data(tmp_path):
    root = tmp_path / "data"
    for folder in ("flickr8k/Flicker8k_Dataset", "coco/val2017", "pascal50s/images"):
        (root / folder).mkdir(parents=True)
        for name in NAMES:
            tiny.picture(int(name[:3])).save(root / folder / name)

    text = root / "flickr8k" / "Flickr8k_text"
    write(text / "Flickr8k.token.txt", [f"x#{at}\tdog{at} {logit}" for at, (*_, logit) in enumerate(ROWS)])
    write(text / "CrowdFlowerAnnotations.txt", [f"{n}\tx#{at}\t0\t{g}\t{4 - g}" for at, (n, g, _) in enumerate(ROWS)])
    write(text / "ExpertAnnotations.txt", [f"{n}\tx#{at}\t{g}\t{g}\t1" for at, (n, g, _) in enumerate(ROWS)])

    graded = [
        {"image": name, "caption": f"a dog {logit}", "rating": grade, "kind": "machine" if at % 3 else "human"}
        for at, (name, grade, logit) in enumerate(ROWS)
    ]
    for file in ("flickr8k_labels/composite.jsonl", "coco_labels/composite.jsonl", "coco_labels/nebula.jsonl"):
        write(root / file, graded)

    rows = [
        {"set": study, "image": f"../coco/val2017/{name}", "caption": f"a dog {logit}", "rating": rating}
        for name, grade, logit in ROWS
        for study, rating in {"kind": 0.5 + grade / 8, "harsh": (grade > 3) / 4}.items()
    ]
    write(root / "rated_generated/ratings.jsonl", rows)

    def pairs(right, count):
        return [
            {"image": f"images/{NAMES[at]}", "captions": ["a 1", "a 2"], "label": at < right} for at in range(count)
        ]

    write(root / "pascal50s/pascal_50s.json", {"HC": pairs(3, 12), "HI": pairs(2, 2), "HM": pairs(2, 4), "MM": []})
    for kind, negatives in {"add_att": "0001", "swap_obj": "02"}.items():
        entries = [
            {"filename": name, "caption": "a dog 1", "negative_caption": f"a cat {logit}"}
            for name, logit in zip(NAMES, negatives, strict=False)
        ]
        write(root / f"sugar-crepe/data/{kind}.json", dict(enumerate(entries)))
    write(root / "sugar-crepe/data_unrefined/add_att.json", "It must not be read.")

    said = [("test", "entailment", 2), ("test", "contradiction", 1), ("test", "contradiction", 3)]
    said += [("test", "contradiction", 0), ("test", "neutral", 9), ("train", "contradiction", 8)]
    rows = [{"image": n, "split": s, "label": label, "sentence": f"a {x}"} for n in NAMES for s, label, x in said]
    write(root / "flickr8k_labels/snli.jsonl", rows)

    def claims(grade):
        return [{"start": 0, "end": 3, "label": str(grade > 2)}, {"start": 5, "end": 8, "label": "vague"}]

    rows = [{"image": n, "split": "test", "caption": f"a {x}, b 7", "claims": claims(g)} for n, g, x in ROWS]
    write(root / "coco_labels/claims.jsonl", rows)
    return root


def figure(results, name, measure, scorer="up"):
    return results["sets"][name]["measures"][measure]["figures"][scorer].value


def test_ratings_of_generated_captions_compare_only_within_a_study_and_on_the_test_split(data):
    results = benchmark({"up": Reader()}, data, sets=["generated", "generated-order"])
    names, grades, logits = map(np.array, zip(*(row for row in ROWS if split_of(row[0]) == "test"), strict=True))
    studies = grades, grades > 3
    taus = [stats.kendalltau(logits, ratings).statistic for ratings in studies]
    assert figure(results, "generated", "kendall_b") == pytest.approx(np.nanmean(taus))
    won = (np.sign(logits[:, None] - logits) + 1) / 2
    duels = [won[(names[:, None] == names) & (ratings[:, None] > ratings)] for ratings in studies]
    assert figure(results, "generated-order", "within_photo_accuracy") == pytest.approx(np.concatenate(duels).mean())


def test_each_set_is_scored_by_its_published_protocol(data):
    results = benchmark({"up": Reader()}, data)
    by_machine = np.arange(len(ROWS)) % 3 > 0
    experts = np.c_[ALL_GRADES, ALL_GRADES, np.ones(len(ROWS))].ravel()
    duels = [(x - y) for own in zip(LOGITS, GRADES, strict=True) for x, g in zip(*own) for y, h in zip(*own) if g > h]  # noqa: B905
    expected = {
        ("flickr8k-crowd", "kendall_b"): stats.kendalltau(ALL_LOGITS, ALL_GRADES).statistic,
        ("flickr8k-crowd", "within_photo_accuracy"): np.mean((np.sign(duels) + 1) / 2),
        ("flickr8k-experts", "kendall_c"): stats.kendalltau(ALL_LOGITS.repeat(3), experts, variant="c").statistic,
        ("composite-flickr8k", "kendall_c"): stats.kendalltau(ALL_LOGITS, ALL_GRADES, variant="c").statistic,
        ("composite-coco", "kendall_c_machines"): (
            stats.kendalltau(ALL_LOGITS[by_machine], ALL_GRADES[by_machine], variant="c").statistic
        ),
        ("nebula", "kendall_c"): stats.kendalltau(ALL_LOGITS, ALL_GRADES, variant="c").statistic,
        ("pascal50s", "accuracy"): (1 / 4 + 1 + 1 / 2) / 3,
        ("snli", "accuracy"): 2 / 3,
        ("sugarcrepe", "add_att"): 3.5 / 4,
        ("sugarcrepe", "accuracy"): (3.5 / 4 + 1 / 2) / 2,
        ("claims", "auc"): roc_auc_score(ALL_GRADES > 2, ALL_LOGITS),
    }
    assert {key: figure(results, *key) for key in expected} == pytest.approx(expected)
    assert set(SETS) - set(results["sets"]) == set(results["absent_sets"]) == {"polaris"}
    assert "model-labelled" in results["sets"]["claims"]["about"]


def test_shuffling_gives_each_sentence_another_photo(data):
    rows = [
        {"image": name, "label": label, "sentence": f"of {name} {logit}"}
        for name in NAMES
        for label, logit in (("true", 1), ("false", 0))
    ]
    write(data / "flickr8k_labels/snli.jsonl", rows)
    benchmark({"up": (reader := Reader())}, data, sets=["snli"])
    own, shuffled, _ = reader.seen
    assert len(own) == len(shuffled) == len(rows) and not own & shuffled


def test_every_two_scorers_get_a_paired_difference(data):
    results = benchmark({"up": Reader(), "same": Reader(), "down": Reader(-1)}, data, sets=["nebula"])
    gaps = results["sets"]["nebula"]["measures"]["kendall_c"]["differences"]
    assert gaps["up"]["same"] == (0, 0, 0) and gaps["up"]["down"] == gaps["same"]["down"]
    assert gaps["up"]["down"].value == pytest.approx(2 * figure(results, "nebula", "kendall_c"))


def test_photos_that_any_scorer_trained_on_or_that_are_missing_are_left_out_for_all(data):
    trained_on = [Photo(data / "coco/val2017" / name).key for name in NAMES[:4]]
    (data / "coco/val2017" / NAMES[4]).unlink()
    results = benchmark({"up": Reader(), "other": Reader(trained_on=trained_on)}, data, data / "out")
    found = results["sets"]["nebula"]
    assert (found["photos"], found["trained_photos"], found["missing_photos"]) == (7, 4, 1)
    expected = stats.kendalltau(ALL_LOGITS[15:], ALL_GRADES[15:], variant="c").statistic
    assert figure(results, "nebula", "kendall_c") == pytest.approx(expected)
    assert results["sets"]["sugarcrepe"]["measures"] == {}
    assert "leave out 4 photos that a scorer trained on" in (data / "out/report.html").read_text()
    assert benchmark({"up": Reader()}, data, sets=["nebula"], photos=3)["sets"]["nebula"]["rows"] == 9


def test_a_photo_that_is_cut_short_is_left_out_for_all_and_counted(data):
    class Looking(Reader):
        def raw_logits(self, photos, captions, progress):
            assert all(photo.open() for photo in photos)
            return super().raw_logits(photos, captions, progress)

    photo = data / "coco/val2017" / NAMES[0]
    tiny.picture(0).resize((256, 256)).save(photo, "JPEG")
    photo.write_bytes(photo.read_bytes()[:-300])
    results = benchmark({"up": Reader(), "looking": Looking()}, data, data / "out", sets=["nebula"])
    expected = stats.kendalltau(ALL_LOGITS[3:], ALL_GRADES[3:], variant="c").statistic
    assert [figure(results, "nebula", "kendall_c", name) for name in ("up", "looking")] == pytest.approx([expected] * 2)
    assert "leave out 1 photo that cannot be read" in (data / "out/report.html").read_text()


def test_flickr8ks_text_files_may_lie_beside_its_photos_folder(data):
    names = ["flickr8k-crowd", "flickr8k-experts"]
    nested = read_sets(data, names)
    for file in (data / "flickr8k/Flickr8k_text").iterdir():
        shutil.move(file, data / "flickr8k")
    (data / "flickr8k/Flickr8k_text").rmdir()
    for name, flat in read_sets(data, names).items():
        pd.testing.assert_frame_equal(flat, nested[name])


def test_composites_photos_are_found_in_either_release_of_coco(data):
    copies = {
        "000000000001.jpg": "val2014/COCO_val2014_000000000001.jpg",
        "COCO_val2014_000000000002.jpg": "train2017/000000000002.jpg",
        "COCO_val2014_000000000003.jpg": "val2017/000000000003.jpg",
    }
    for copy in copies.values():
        write(data / "coco" / copy, [])
    write(data / "coco_labels/composite.jsonl", [{"image": name, "caption": "a 1", "rating": 1} for name in copies])
    found = read_sets(data, ["composite-coco"])["composite-coco"].image.to_list()
    assert found == [str(data / "coco" / copy) for copy in copies.values()]


@pytest.mark.parametrize(("name", "suffix"), [("nebula", ".png"), ("polaris", "")])
def test_nebula_and_polaris_are_read_by_their_own_columns(data, name, suffix):
    shutil.copytree(data / "coco/val2017", data / name / "images")
    rows = [(photo[:3] + suffix, "['a', 'b']", f"a dog {logit}", -grade) for photo, grade, logit in ROWS]
    pd.DataFrame(rows, columns=["imgid", "refs", "mt", "score"]).to_csv(data / name / f"{name}_test.csv", index=False)
    expected = stats.kendalltau(ALL_LOGITS, -ALL_GRADES, variant="c").statistic
    assert figure(benchmark({"up": Reader()}, data, sets=[name]), name, "kendall_c") == pytest.approx(expected)


def test_pascal50s_is_read_from_its_publishers_matlab_files(data):
    def cell(text):
        return np.array([[text]], object)

    pairs = [("a.jpg", "a dog ", "a cat"), ("b.jpg", "a cow", "a hen")]
    choices = [[1] * 25 + [-1] * 23, [1] * 10 + [-1] * 38]
    votes = [
        (cell("a reference"), cell(first), cell(second), choice)
        for (_, first, second), answers in zip(pairs, choices, strict=True)
        for choice in answers
    ]
    folder = data / "pascal50s"
    (folder / "pascal_50s.json").unlink()
    (photos := folder / "VOCdevkit/VOC2010/JPEGImages").mkdir(parents=True)
    savemat(folder / "pair_pascal.mat", {"new_input": np.array(pairs, "O,O,O"), "category": [1, 4]})
    with pytest.raises(InputError, match=r"consensus_pascal\.mat is missing"):
        read_sets(data, ["pascal50s"])
    savemat(folder / "consensus_pascal.mat", {"triplets": np.array(votes, "O,O,O,O")})
    assert read_sets(data, ["pascal50s"])["pascal50s"].to_numpy().tolist() == [
        ["HC", str(photos / "a.jpg"), "a dog", "a cat"],
        ["MM", str(photos / "b.jpg"), "a hen", "a cow"],
    ]
    savemat(folder / "consensus_pascal.mat", {"triplets": np.array(votes[:48], "O,O,O,O")})
    with pytest.raises(InputError, match="are not Pascal-50S"):
        read_sets(data, ["pascal50s"])


def test_the_cost_is_taken_on_pairs_that_no_cache_can_hold(data):
    first, second = Reader(), Reader()
    benchmark({"first": first, "second": second}, data, sets=["nebula"])
    photos, captions = zip(
        *(map(set, zip(*pairs, strict=True)) for pairs in (*first.seen, second.seen[-1])), strict=True
    )
    for parts in (photos, captions):
        assert len(set.union(*parts)) == sum(map(len, parts))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("sugar-crepe/data/add_att.json", [1], "is not SugarCrepe's"),
        ("sugar-crepe/data/add_att.json", {"0": {"filename": "a", "caption": "b"}}, "is not SugarCrepe's"),
        ("coco_labels/nebula.jsonl", [{"image": "a", "caption": "b", "rating": "good"}], "row 1: the rating is 'good'"),
        ("coco_labels/nebula.jsonl", [{"image": "a", "caption": "b"}], "no 'rating' column"),
        ("coco_labels/nebula.jsonl", [{"imgid": "a", "mt": "", "score": 1}], "holds no captions"),
    ],
)
def test_a_bad_file_stops_the_run_before_anything_is_scored(data, file, content, message):
    write(data / file, content)
    with pytest.raises(InputError, match=message):
        benchmark({"up": (reader := Reader())}, data)
    assert not reader.seen


def test_sugarcrepes_lists_may_lie_in_a_folder_of_their_own(data):
    shutil.move(data / "sugar-crepe/data", data / "sugarcrepe")
    assert benchmark({"up": Reader()}, data, sets=["sugarcrepe"])["sets"]["sugarcrepe"]["rows"] == 6


def test_the_command_adds_cosine_and_the_tally(command, data, reward_folder, strict_folder, tmp_path):
    models = ["--model", reward_folder, "--model", strict_folder, "--by-claims"]
    done = command("benchmark", data, *models, "--photos", 10, "--output", tmp_path / "out")
    results = json.loads((tmp_path / "out/metrics.json").read_text())
    assert list(results["scorers"]) == [
        str(reward_folder),
        str(strict_folder),
        f"the tally of {strict_folder}",
        "cosine",
    ]
    assert all(scorer["seconds_a_pair"] > 0 for scorer in results["scorers"].values())
    assert "This compares 4 scorers on 11 sets." in done.stdout
    for text in (done.stdout, (tmp_path / "out/report.html").read_text()):
        assert "not found in the data folder: polaris at polaris/polaris_test.csv." in text


def test_the_command_names_what_is_missing_before_it_loads_a_model(command, data):
    assert "holds none of the sets" in command("benchmark", data / "coco", "--model", "absent").stderr
    assert "There is no set 'sugar'" in command("benchmark", data, "--set", "sugar", "--model", "absent").stderr
    shutil.rmtree(data / "pascal50s")
    assert "pascal50s/pascal_50s.json" in command("benchmark", data, "--set", "pascal50s", "--model", "absent").stderr


@pytest.fixture
def own_files(data):
    """Grades from 1 to 4, and choices in which people side with the higher logit on 9 photos of 11, and tie once."""
    folder = data / "coco/val2017"
    graded = [{"image": name, "caption": f"dog{at} {x}", "stars": g} for at, (name, g, x) in enumerate(ROWS)]
    write(folder / "graded.jsonl", graded)
    votes = ["rival"] * 9 + ["caption"] * 2 + ["tie"]
    duels = zip(NAMES, votes, strict=True)
    write(folder / "choices.jsonl", [{"image": n, "caption": "a 1", "rival": "a 2", "vote": v} for n, v in duels])
    return folder / "graded.jsonl", folder / "choices.jsonl"


def test_ones_own_ratings_and_choices_are_sets_with_paired_differences(own_files):
    graded, choices = own_files
    ratings = [Source(graded, rating_column="stars", rating_scale=(1, 4)), choices]
    results = benchmark({"up": Reader(), "down": Reader(-1)}, ratings=ratings)
    assert list(results["sets"]) == list(map(str, own_files)) and results["absent_sets"] == {}
    tau = stats.kendalltau(ALL_LOGITS, ALL_GRADES).statistic
    assert figure(results, str(graded), "kendall_b") == pytest.approx(tau)
    lead = results["sets"][str(choices)]["measures"]["accuracy"]["differences"]["up"]["down"]
    assert lead.value == pytest.approx(9 / 11 - 2 / 11) and lead.low < lead.value < lead.high


def test_ones_own_set_leaves_out_trained_photos_beside_a_public_one(data, own_files):
    _, choices = own_files
    reader = Reader(trained_on=[Photo(choices.with_name(NAMES[0])).key])
    results = benchmark({"up": reader}, data, ratings=choices, sets=["snli"])
    assert list(results["sets"]) == [str(choices), "snli"]
    assert figure(results, str(choices), "accuracy") == pytest.approx(8 / 10)


@pytest.mark.parametrize("name", ["benchmark", "evaluate"])
def test_both_commands_take_choices_and_several_rewards(command, own_files, tmp_path, monkeypatch, name):
    scorers = {"up": Reader(), "down": Reader(-1), "cosine": Reader(0)}
    monkeypatch.setattr("vqar_reward.load_reward", lambda model, **_: scorers[model])
    models = [word for model in scorers for word in ("--model", model)]
    done = command(name, "--ratings", own_files[1], *models, "--output", tmp_path / "out")
    for text in (done.stdout, (tmp_path / "out/report.html").read_text()):
        assert "down: the paired difference is 0.636 [" in text and "up minus cosine" in text


@pytest.mark.parametrize(("words", "message"), [("", "or your own --ratings"), ("--ratings a.csv", "no ratings at")])
def test_the_command_needs_something_to_measure_on(command, words, message):
    assert message in command("benchmark", *words.split(), "--model", "absent").stderr
