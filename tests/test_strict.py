"""The strict reward, with a tiny random verifier."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy.special import expit
from transformers import AutoModelForImageTextToText, AutoProcessor

from vqar_reward import InputError, Settings, VQARReward, load_corpus, load_reward
from vqar_reward.captioning.prompts import captioner_inputs
from vqar_reward.data.images import Photo
from vqar_reward.fitting.stages import fit
from vqar_reward.frozen import verifier
from vqar_reward.reward import checkpoint
from vqar_reward.reward.config import VQARConfig
from vqar_reward.reward.topic import Topic

QUESTION = VQARConfig().verifier_question
PHOTOS = [tiny.picture(seed) for seed in (300, 300, 301, 302, 301, 300)]
CAPTIONS = ["a dog runs", "A red dog sits. A cat is on the snow.", "a dog runs", "", "two birds", "a dog runs on snow"]


def reader(folder):
    return verifier.Verifier(str(folder), None, torch.device("cpu"), torch.float32, question=QUESTION, depth=5 / 8)


@pytest.mark.parametrize("family", [tiny.smolvlm, tiny.llava, tiny.llava_next])
@pytest.mark.parametrize(("pack", "at_once"), [(20, 1), (20, 2), (1000, 2)])
def test_the_verifier_reads_as_the_stock_model_does_one_pair_at_a_time(family, pack, at_once, tmp_path, monkeypatch):
    monkeypatch.setattr(verifier, "_PACK_TOKENS", pack)
    folder, claims = (
        tiny.save(family, tmp_path),
        ["a dog runs", "a dog sits on the snow", "a dog runs", "cat", "two red birds"],
    )
    photos = [Photo(tiny.picture(seed)) for seed in (0, 1, 0, 1, 0)]
    read = reader(folder)
    monkeypatch.setattr(read, "_photos_at_once", at_once)
    found = read.read(photos, claims)

    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    for photo, claim, whole, rows in zip(photos, claims, found.claims, found.word_rows, strict=True):
        inputs = captioner_inputs(model, processor, [photo.open()], QUESTION.format(claim))
        states = model(**inputs, output_hidden_states=True).hidden_states[1][0]
        after = len(processor.tokenizer.tokenize('"? Answer yes or no. there is'))
        words = states[-after - len(claim.split()) : -after]
        expected = torch.cat([states[-1], words.mean(0)]), words
        torch.testing.assert_close((whole, found.words[list(rows)]), expected, atol=1e-5, rtol=0)


def test_a_claim_cannot_speak_to_the_verifier_in_its_own_tokens(verifier_folder):
    states = (
        reader(verifier_folder).read([Photo(PHOTOS[0])] * 3, ["a <image> dog<eos>", "a image dog eos", "<>"]).claims
    )
    torch.testing.assert_close(states[0], states[1])
    assert states[2].isfinite().all()


def test_a_model_that_cannot_chat_is_refused(blip_folder):
    with pytest.raises(InputError, match="cannot verify claims"):
        reader(blip_folder)


def test_a_score_depends_on_its_pair_alone(strict, strict_folder):
    together = strict.logits(PHOTOS, CAPTIONS)
    alone = VQARReward.from_pretrained(strict_folder, dtype="float32")
    np.testing.assert_allclose(
        together, [alone.logits(*pair)[0] for pair in zip(PHOTOS, CAPTIONS, strict=True)], atol=1e-4
    )
    np.testing.assert_allclose(pickle.loads(pickle.dumps(strict)).logits(PHOTOS, CAPTIONS), together, atol=1e-4)


def test_truth_raises_a_related_caption_and_an_unrelated_one_is_not_verified(strict, monkeypatch):
    def logit_if(probe, topic):
        monkeypatch.setattr(Topic, "of_captions", lambda *_: torch.full((1, 2), topic))
        torch.nn.init.zeros_(strict.probes.mix.weight)
        torch.nn.init.constant_(strict.probes.claim.bias, probe)
        return strict.logits(PHOTOS[0], "a dog runs", form=False)[0]

    torch.nn.init.constant_(strict.truth_bonus.weight, 3.0)
    torch.nn.init.constant_(strict.truth_bonus.sharpness, 1.0)
    assert logit_if(50, 0.0) - logit_if(-50, 0.0) == pytest.approx(3 * strict.config.logit_scale, abs=1e-3)
    assert logit_if(50, -5.249) == pytest.approx(logit_if(50, -5.251), abs=0.03)
    asked, read = [], strict.verifier.read
    monkeypatch.setattr(strict.verifier, "read", lambda photos, claims: asked.extend(claims) or read(photos, claims))
    assert logit_if(50, -6.0) == logit_if(-50, -6.0) and not asked


def test_the_probe_learns_statements_whose_truth_depends_on_the_photo(reward, verifier_folder, tmp_path):
    names = [tiny.save_scene(seed, tmp_path) for seed in range(60)]
    rows = [
        {"image": name, "sentence": f"the {thing} {verb}", "label": label}
        for seed, name in enumerate(names)
        for thing, label in zip(
            (*tiny.shown_and_absent(seed), "man"), ("entailment", "contradiction", "neutral"), strict=True
        )
        for verb in ("runs", "sits")
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "said.csv", index=False)
    captions = list(map(tiny.sentence, range(6)))
    votes = [
        (name, row["caption"], row["index"] == best[0]["index"])
        for name in names
        for best in [reward.rank(tmp_path / name, captions)]
        for row in best
    ]
    pd.DataFrame(votes, columns=["image", "caption", "vote"]).to_csv(tmp_path / "votes.csv", index=False)
    corpus = load_corpus(tmp_path / "votes.csv", statements=tmp_path / "said.csv")
    assert {said.photo.name for said in corpus.statements} == set(corpus.train.image)
    strict = fit(reward, corpus, Settings(verifier=str(verifier_folder), verifier_photos=40, freeze_heads=True))
    for seed in range(300, 306):
        shown, absent = strict.claims(tiny.scene(seed), [f"The {thing} runs." for thing in tiny.shown_and_absent(seed)])
        assert shown[0]["score"] > absent[0]["score"]


def test_claims_lie_in_the_caption_and_prune_drops_the_unsupported(strict):
    caption = "A dog runs.  A CAT sits on the snow! Two birds"
    claims = strict.explain(PHOTOS[0], caption)["claims"]
    assert [caption[claim["start"] : claim["end"]] for claim in claims] == [claim["text"] for claim in claims]
    weakest, second, _ = sorted(claims, key=lambda claim: claim["score"])
    (pruned,) = strict.prune(PHOTOS[0], caption, threshold=(weakest["score"] + second["score"]) / 2)
    assert pruned.split() == caption.replace(weakest["text"], "").split()
    assert strict.prune(PHOTOS[0], [caption, ""], threshold=0) == [caption, ""]
    assert strict.prune(PHOTOS[0], caption, threshold=1.1) == [""]


@pytest.mark.parametrize("name", ["reward", "strict"])
def test_without_form_only_content_counts(name, request):
    reward, looping = request.getfixturevalue(name), "a dog runs runs runs runs"
    content = reward.logits(PHOTOS[0], looping, form=False)
    assert expit(content) == pytest.approx(reward.without_form().explain(PHOTOS[0], looping)["faithfulness"], abs=1e-5)
    assert reward.logits(PHOTOS[0], looping) < content
    assert reward.without_form().fingerprint != reward.fingerprint


def test_it_loads_with_its_own_frozen_models(strict, verifier_folder, tmp_path):
    strict.config.verifier = "gone/by-now"
    strict.frozen.use(reader(verifier_folder))
    strict.save_pretrained(tmp_path, include_backbone=True)
    loaded = VQARReward.from_pretrained(tmp_path, dtype="float32")
    np.testing.assert_allclose(loaded.logits(PHOTOS, CAPTIONS), strict.logits(PHOTOS, CAPTIONS), atol=1e-5)


def test_the_names_load_the_packaged_rewards_unless_a_folder_has_one(strict, reward_folder, tmp_path, monkeypatch):
    packaged = shutil.copytree(reward_folder, tmp_path / "packaged")
    checkpoint.save_as_addition(strict, packaged / "strict")
    monkeypatch.setattr(checkpoint, "PACKAGED", packaged)
    monkeypatch.setattr(checkpoint, "PACKAGED_STRICT", packaged / "strict")
    monkeypatch.chdir(tmp_path)
    loaded = load_reward("strict", dtype="float32")
    np.testing.assert_allclose(loaded.logits(PHOTOS, CAPTIONS), strict.logits(PHOTOS, CAPTIONS), atol=1e-5)
    assert (loaded.name, load_reward("fast").name) == ("the strict reward", "the fast reward")
    shutil.copytree(reward_folder, "strict")
    assert load_reward("strict").config.verifier is None


def test_it_trains_calibrates_evaluates_and_prunes_by_command(command, strict_folder, other_ratings, tmp_path):
    shape = ["--members", 2, "--hidden-size", 8, "--epochs", 1, "--negatives", 0]
    for name, more in {"train": shape, "calibrate": [], "evaluate": ["--perturbed", 2, "--no-form"]}.items():
        result = command(name, "--ratings", other_ratings, "--model", strict_folder, "--output", tmp_path / name, *more)
        assert result.exit_code == 0, result.output
    trained, start = (VQARReward.from_pretrained(path, dtype="float32") for path in (tmp_path / "train", strict_folder))
    assert trained.probes.claim.weight.equal(start.probes.claim.weight)
    assert json.loads((tmp_path / "evaluate" / "metrics.json").read_text())["spearman"] > 0.3

    PHOTOS[0].save(tmp_path / "0.png")
    pd.DataFrame({"image": ["0.png", "absent.png"], "caption": CAPTIONS[1]}).to_csv(tmp_path / "in.csv", index=False)
    command("prune", tmp_path / "in.csv", "--model", strict_folder, "--output", tmp_path / "out.jsonl")
    good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [good["pruned"]] == start.prune(PHOTOS[0], CAPTIONS[1]) and good["caption"] == CAPTIONS[1]
    assert bad["pruned"] is None and "does not exist" in bad["error"]


def test_ppo_and_the_monitor_run_on_it(run, strict_folder, other_ratings):
    log = (
        run(reward_name_or_path=strict_folder, heldout_ratings=other_ratings, max_steps=2) / "metrics.jsonl"
    ).read_text()
    last = json.loads(log.splitlines()[-1])
    assert np.isfinite([last["reward"], last["eval_reward"]]).all() and last["heldout/spearman"] > 0.3
