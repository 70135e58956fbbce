"""Captions that are not English prose: other languages, tag lists, and those of charts and screenshots."""

import base64
import io
import json

import pandas as pd
import pytest
import tiny

from vqar_reward import InputError, Photo
from vqar_reward.apps.rating.marks import markable_words
from vqar_reward.apps.serving.reward_server import make_app
from vqar_reward.claims.splitting import split_claims
from vqar_reward.fitting.fit_languages import fit_languages
from vqar_reward.reward import batching
from vqar_reward.text.caption_style import main_style, style_of
from vqar_reward.text.health import is_cut_off, repeats_a_phrase
from vqar_reward.text.words import words

PHOTO = tiny.picture(0)
GERMAN = "Ein brauner Hund läuft über die Wiese."
SPANISH = "Un perro corre por la playa."
CHINESE = "一个男人在骑自行车。"
TAGS = "dog, grass, red ball, outdoors"
CHART = "A bar chart of quarterly revenue, with Q1 at $1.2M."


@pytest.mark.parametrize(
    ("caption", "style"),
    [
        (GERMAN, "de"),
        (f'"{GERMAN}"', "de"),
        ("Eine Katze.", "de"),
        (SPANISH, "es"),
        ("Une table orange dans un restaurant", "fr"),
        ("Pes běží po trávě.", "cs"),
        ("一只猫", "zh"),
        ("猫がソファで寝ている", "ja"),
        (TAGS, "tags"),
        ("#sunset #beach #travel", "tags"),
        (CHART, "figures"),
        ("Screenshot of the Settings app", "figures"),
        ('A man holds a sign that reads "Wir sind das Volk und wir sind hier"', "en"),
        ("a dog runs on the grass, dog, puppy, hd", "en"),
        ("dog, grass, dog", "en"),
        ("A tall, thin, old man", "en"),
        ("arafed araffe dog", "en"),
        ("asdf qwer zxcv", "en"),
        ("a brwn dgo rnus on teh grsas", "en"),
        ("grass on runs dog brown a und der mit", "en"),
        ("a calico", "en"),
        ("", "en"),
    ],
)
def test_a_captions_style_is_found_and_garbled_english_stays_english(caption, style):
    assert style_of(caption) == style


def test_a_run_keeps_its_language_in_doubt():
    assert style_of("Un gato.", "es") == "es" and style_of("A dog runs on the grass.", "es") == "en"
    assert main_style([GERMAN, GERMAN, "A dog."]) == "de" and main_style([GERMAN, "A dog."]) == "en"


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("一个男孩在草地上。", ["一个", "男孩", "在", "草地", "上"]),
        ("สุนัขวิ่งบนสนามหญ้า", ["สุนัข", "วิ่ง", "บน", "สนาม", "หญ้า"]),
        ("😀一个男孩 runs", ["一个", "男孩", "runs"]),
        ("एक कुत्ता घास पर", ["एक", "कुत्ता", "घास", "पर"]),
    ],
)
def test_words_are_found_in_any_script_and_can_be_marked(caption, expected):
    assert words(caption) == expected
    assert [caption[start:end] for start, end in markable_words(caption)] == expected


def test_sentences_and_loops_are_found_without_spaces():
    first = "一只狗在草地上跑\uff0c它看起来很高兴\uff0c天气也非常好。"
    assert [claim.text for claim in split_claims(first + CHINESE)] == [first, CHINESE]
    assert repeats_a_phrase("一个男人在骑自行车在骑自行车在骑自行车") and not repeats_a_phrase(first + CHINESE)
    assert is_cut_off("A boy eats an") and not is_cut_off("Der Junge hat eine rote Jacke an")


@pytest.mark.parametrize("caption", [GERMAN, CHINESE, TAGS, CHART])
def test_sound_text_of_another_style_is_scored_by_its_content_and_a_loop_is_not(reward, caption):
    def charge(text):
        return (reward.logits(PHOTO, text, form=False) - reward.logits(PHOTO, text))[0]

    assert charge(caption) == 0 < charge(f"{caption} {caption} {caption}")


@pytest.mark.parametrize("escape", [GERMAN, TAGS, "a chart dog the the on"])
def test_a_policy_cannot_escape_the_critic_by_changing_its_style(reward, escape):
    function = reward.as_trl_reward()
    function(completions=[tiny.sentence(0), tiny.sentence(1)], image=[PHOTO] * 2)
    assert function(completions=[escape], image=[PHOTO])[0] < reward.logits(PHOTO, escape, form=False)[0] - 0.1


def test_a_german_run_is_spared_in_german_alone(reward):
    captions = [GERMAN, GERMAN, SPANISH, tiny.sentence(0)]
    for function in (reward.as_trl_reward(), reward.as_trl_reward(language="de")):
        function(completions=[GERMAN], image=[PHOTO])
        charges = reward.logits(PHOTO, captions, form=False) - function(completions=captions, image=[PHOTO] * 4)
        assert charges[:2] == pytest.approx(0, abs=1e-5) and (charges[2:] > 2).all()


@pytest.mark.parametrize("call", ["score", "grades", "aspects", "claims", "prune", "rank"])
def test_the_verifier_refuses_a_language_that_it_has_not_learned(strict, call):
    with pytest.raises(InputError, match=r"cannot check German.*multilingual judge"):
        getattr(strict, call)(PHOTO, ["A dog runs.", GERMAN])


def test_a_late_foreign_caption_is_refused_before_any_work(strict, monkeypatch):
    monkeypatch.setattr(batching, "_SLOW_PAIRS", 1)
    monkeypatch.setattr(type(strict.verifier), "read", lambda *_: pytest.fail("The verifier has run."))
    with pytest.raises(InputError, match="cannot check German"):
        strict.grades([tiny.picture(0), tiny.picture(1)], ["A dog runs.", GERMAN])


def test_one_foreign_sample_ends_no_english_run_and_a_german_run_does_not_start(strict):
    assert len(strict.as_trl_reward()(completions=["A dog runs.", GERMAN], image=[PHOTO] * 2)) == 2
    with pytest.raises(InputError, match="cannot check German"):
        strict.as_trl_reward()(completions=[GERMAN], image=[PHOTO])


def test_a_job_keeps_a_foreign_caption_whole_and_says_why(command, strict_folder, photo_folder, tmp_path):
    pairs = photo_folder / "in.csv"
    pd.DataFrame({"image": ["200.png", "201.png"], "caption": ["A dog runs.", SPANISH]}).to_csv(pairs, index=False)
    assert command("prune", pairs, "--model", strict_folder, "--output", tmp_path / "out.csv").exit_code == 3
    row = pd.read_csv(tmp_path / "out.csv").iloc[1]
    assert row.caption == SPANISH and "cannot check Spanish" in row.error


def test_a_language_is_put_on_the_english_scale(reward):
    photos = [Photo(tiny.picture(seed)) for seed in range(2)]
    captions = {"en": ["a red dog runs", "a cat sits on the snow"], "de": [GERMAN, "Eine Katze sitzt im Schnee."]}

    def means(language):
        texts = captions[language]
        return [reward.logits(photos, order, form=False).mean() for order in (texts, texts[::-1])]

    english = means("en")
    assert means("de") != pytest.approx(english, abs=1e-2)
    fit_languages(reward, photos, captions)
    assert means("de") == pytest.approx(english, abs=1e-2) and means("en") == english


@pytest.mark.parametrize("action", ["calibrate", "train"])
def test_german_ratings_can_be_learned_from(action, command, reward, reward_folder, other_ratings, tmp_path):
    rows = pd.read_csv(other_ratings).groupby("image").head(6)[["image"]]
    rows["image"] = [other_ratings.parent / name for name in rows.image]
    german = [f"Ein Hund läuft über die Wiese, wo das Wort {colour} steht" for colour in tiny.COLOURS]
    rows["caption"] = german * (len(rows) // len(german))
    logits = reward.logits(rows.image, rows.caption)
    rows.assign(vote=(logits > logits.mean()).astype(int)).to_csv(tmp_path / "votes.csv", index=False)
    settings = ["--members", 2, "--hidden-size", 8, "--epochs", 1] if action == "train" else []
    arguments = "--ratings", tmp_path / "votes.csv", "--model", reward_folder, "--output", tmp_path / "mine", *settings
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vqar_reward.reward.checkpoint.PACKAGED", reward_folder)
        assert command(action, *arguments).exit_code == 0
    assert json.loads((tmp_path / "mine" / "config.json").read_text())["logit_scale"] > reward.config.logit_scale


def test_a_server_holds_a_trainers_samples_to_one_language(reward):
    buffer = io.BytesIO()
    PHOTO.save(buffer, "png")
    body = {"images": [base64.b64encode(buffer.getvalue()).decode()], "captions": [GERMAN]}

    def grade(server_language, **fields):
        return (
            make_app(reward, language=server_language).test_client().post("/grade", json=body | fields).json["grades"]
        )

    spared = grade("en")
    assert grade("en", completions=True) < spared == grade("de", completions=True) == grade("en", language="de")
