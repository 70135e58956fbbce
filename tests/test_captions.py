"""What is judged of a caption, and what is written out."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tiny

from vqar_reward import VQARReward
from vqar_reward.claims.splitting import split_claims
from vqar_reward.claims.verdicts import Verdict, first_uses
from vqar_reward.data.sources import Source
from vqar_reward.scorers.trl_reward import TRLReward
from vqar_reward.text.stored_captions import read_caption
from vqar_reward.text.words import words

DOG = "A dog runs."
REASONED = [
    f"A dragon sits. <answer>{DOG}</answer>",
    f"<think>\nI see a cat.\nKeep it short.\n</think>\n\n{DOG}\n",
    f"<|channel>thought\nA cat? No.\n<channel|>{DOG}",
    f"<|channel>thought\n<channel|>{DOG}<turn|>",
    f"A cat? No.\n<channel|>{DOG}",
    f"[THINK]A cat? No.[/THINK]{DOG}",
    f"\u25c1think\u25b7A cat?\u25c1/think\u25b7{DOG}",
    f"<|channel|>analysis<|message|>A cat?<|end|><|start|>assistant<|channel|>final<|message|>{DOG}<|return|>",
]
ECHOED = [
    f"system\nYou are a helpful assistant.\nuser\nDescribe this image.\nassistant\n{DOG}",
    f"system\r\nYou are an assistant\r\nuser\r\nDescribe it.\r\nassistant\r\n{DOG}",
    f"<|im_start|>user\n<|image_pad|>Describe it.<|im_end|>\n<|im_start|>assistant\n{DOG}<|im_end|>",
    f"USER:  \nDescribe this image. ASSISTANT: {DOG}",
    f"A chat between a human and an assistant. USER: <image>\nDescribe it. ASSISTANT: {DOG}",
    f"<bos><start_of_turn>user\nDescribe it.<end_of_turn>\n<start_of_turn>model\n{DOG}",
    f"<|start_header_id|>user<|end_header_id|>\n\nWhat?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n{DOG}",
    f"[INST] <image>\nDescribe it. [/INST] {DOG}",
    f"user\nDescribe it.\nassistant\n<think>A cat?</think>{DOG}",
]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    tiny.picture(0).save("set/a.png")


def table(*captions):
    Path("in.jsonl").write_text("\n".join(json.dumps({"image": "set/a.png", "caption": text}) for text in captions))
    return "in.jsonl"


def column(name):
    return [json.loads(line)[name] for line in Path("out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("text", REASONED + ECHOED)
def test_only_the_answer_is_judged_and_kept(text):
    Path("set/a.txt").write_text(text)
    for source in (Source(table(text)), Source("set"), Source("set", one_caption_per_file=True)):
        assert [(row.caption, row.cells["caption"]) for row in source] == [(DOG, DOG)]


def test_the_trl_callable_knows_every_mark_of_reasoning():
    reward = TRLReward("is a dog", lambda _, captions, *__: np.array([text == DOG for text in captions]))
    assert reward(completions=REASONED, image=["a.png"] * len(REASONED)) == [True] * len(REASONED)


def test_each_line_may_have_reasoning_of_its_own():
    Path("set/a.txt").write_text("<think>Hm.</think>A dog.\n<think>So.</think>A pet.\n")
    assert [row.caption for row in Source("set")] == ["A dog.", "A pet."]


@pytest.mark.parametrize("name", ["filter", "prune"])
def test_what_is_written_out_is_what_was_judged(command, reward_folder, name):
    Path("set/a.txt").write_text(REASONED[0])
    for source, output in (("set", "kept/"), (table(REASONED[0]), "out.jsonl")):
        command(name, source, "--output", output, "--threshold", 0, "--model", reward_folder)
    assert Path("kept/a.txt").read_text() == f"{DOG}\n" and column("caption") == [DOG]


@pytest.mark.parametrize(
    ("text", "judged"),
    [
        ("The owner&#8217;s dog &amp; a bin.", "The owner\u2019s dog & a bin."),
        (f"<p>{DOG}</p>\n", DOG),
        ('<p class="x">A <a href="/d">dog</a>.</p><p>It <em>runs</em>.<br />Fast.</p>', "A dog.\nIt runs.\nFast."),
        (f"<image>\n{DOG}<|im_end|>", DOG),
        ("A slide with a <p> tag, fish&notes, and 3 < 4 > 2", None),
        ("A sign says [THINK] in red.", None),
        ("User interface of an assistant: a chat window.", None),
        ("A screen reads USER: hello, and ASSISTANT: hi.", None),
    ],
)
def test_markup_is_not_judged_and_stays_in_the_output(text, judged):
    assert read_caption(text) == (judged or text, text, None)


@pytest.mark.parametrize(
    ("text", "judged"),
    [
        ("zq7, a dog runs.", "a dog runs."),
        ("ZQ7. A dog runs.", DOG),
        ("Photograph of zq7, a dog.", "Photograph of a dog."),
        ("a zq7 dog", "a dog"),
        ("A dog runs, zq7.", DOG),
        ("a zq77 dog", "a zq77 dog"),
    ],
)
def test_a_trigger_word_is_not_judged(text, judged):
    assert read_caption(text, "zq7").judged == judged


def test_a_trigger_word_changes_no_score_and_outlasts_pruning(command, reward_folder, monkeypatch):
    captions = [
        "a dog runs.",
        "zq7, a dog runs.",
        "a zq7 dog runs.",
        "zq7, a cat sits. a dog runs.",
        "zq7, a cat sits.",
    ]
    flags = "--output", "out.jsonl", "--trigger-word", "zq7", "--model", reward_folder
    command("score", table(*captions), *flags)
    assert column("score")[1:3] == pytest.approx(column("score")[:1] * 2) and column("caption") == captions

    def without_the_cat(_, photos, texts, threshold):
        return [text.replace("a cat sits.", "").strip() for text in texts]

    monkeypatch.setattr(VQARReward, "prune", without_the_cat)
    command("prune", "in.jsonl", *flags)
    assert column("pruned") == [*captions[:3], "zq7, a dog runs.", ""]


@pytest.mark.parametrize(("opener", "is_named"), [("zq7,", True), ("Two", False), ("Photograph:", False)])
def test_an_unknown_word_that_starts_nearly_every_caption_is_named(command, reward_folder, opener, is_named):
    source = table(DOG, *(f"{opener} dogs run {number} laps." for number in range(9)))
    result = command("score", source, "--output", "out.jsonl", "--model", reward_folder)
    assert result.exit_code == 0 and (f"--trigger-word {opener.lower()[:3]}" in result.stderr) == is_named


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_words_and_phrases_point_into_the_caption_as_it_was_written(form):
    caption = unicodedata.normalize(form, "Voilà. A naïve piñata hangs in a café.")
    claim = split_claims(caption)[1]
    verdict = Verdict(claim, -1.0, doubts=(0, 0, 0, 0, 0, 0, 1))
    found = [unicodedata.normalize("NFC", caption[start:end]) for start, end in (*verdict.words, verdict.phrase)]
    assert found == ["A", "naïve", "piñata", "hangs", "in", "a", "café", "café"]
    assert words(claim.text) == [word.lower() for word in found[:-1]]
    assert list(first_uses(["cafés", unicodedata.normalize(form, "café")])) == [[True], [False]]
