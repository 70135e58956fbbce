import json
import math
import multiprocessing
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny
import torch
from accelerate import debug_launcher
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from vqar_reward import InputError, VQARReward
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example
from vqar_trainers import PPOConfig, PPOTrainer, RewardMonitor, detail_reward, load_photo_set, repetition_reward
from vqar_trainers.captioners import Samples, adapt
from vqar_trainers.core.rollout import Rollout
from vqar_trainers.objectives.ppo import clipped_loss, leave_one_out_advantages

PHOTOS = [Example(Photo(tiny.picture(seed)), []) for seed in range(4)]


def says_dog(completions, **_):
    return [float("dog" in text.split()[:1]) for text in completions]


def is_long(completions, **_):
    return [float(len(text)) for text in completions]


def trainer_for(folder, reward=says_dog, family=tiny.blip, photos=PHOTOS, **settings):
    defaults = {
        "per_device_train_batch_size": 4,
        "max_completion_length": 5,
        "max_steps": 4,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "temperature": 1.0,
        "bf16": False,
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
    }
    model, processor = tiny.make(family)
    return PPOTrainer(model, reward, PPOConfig(str(folder), **defaults | settings), photos, processor)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@given(st.lists(st.floats(-10, 10), min_size=2, max_size=8))
def test_an_advantage_is_the_return_less_the_mean_of_the_others(returns):
    expected = [value - (sum(returns) - value) / (len(returns) - 1) for value in returns]
    values = torch.tensor([returns], dtype=torch.float64)
    assert leave_one_out_advantages(values, values.isfinite())[0].tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("returns", "expected"),
    [([0.1, 0.1, 0.1], [0, 0, 0]), ([1, torch.nan, 3], [-2, 0, 2]), ([torch.inf, 5, torch.nan], [0, 0, 0])],
)
def test_equal_and_invalid_returns_teach_nothing(returns, expected):
    values = torch.tensor([returns])
    assert leave_one_out_advantages(values, values.isfinite())[0].tolist() == expected


def test_the_expected_update_is_the_exact_gradient_of_reward_minus_kl():
    """A policy of three steps and three tokens, of which 0 stops, has 15 captions. Each has a reward of its own."""
    captions = sorted({row[: row.index(0) + 1] if 0 in row else row for row in product(range(3), repeat=3)})
    generator, beta = torch.Generator().manual_seed(0), 0.3
    rewards = 5 * torch.randn(len(captions), generator=generator)
    logits, start = torch.randn(2, 3, 4, 3, generator=generator)  # by step, last token or none, and next token
    logits.requires_grad_()
    tokens = pad_sequence(list(map(torch.tensor, captions)), batch_first=True)
    mask = torch.arange(3) < torch.tensor(list(map(len, captions)))[:, None]
    last_tokens = torch.nn.functional.pad(tokens[:, :-1], (1, 0), value=3)
    policy, reference = (table.log_softmax(2)[torch.arange(3), last_tokens, tokens] * mask for table in (logits, start))
    chances = policy.sum(1).exp()
    objective = (chances * (rewards - beta * (policy - reference).sum(1))).sum()

    trainer = mock.Mock(args=SimpleNamespace(epsilon=0.2, target_kl=None))
    expected_loss = 0
    for rows in map(list, product(range(len(captions)), repeat=2)):
        sampled = policy[rows].detach()
        rollout = Rollout([True], tokens[rows], mask[rows], rewards[rows], reference[rows], beta, sampled)
        trainer.log_probs.return_value = policy[rows], None
        loss = PPOTrainer.compute_loss(trainer, None, {"photos": None, "rollout": rollout})
        expected_loss += chances[rows].prod().detach() * loss
    (exact,), (update,) = (
        torch.autograd.grad(value, logits, retain_graph=True) for value in (objective, -expected_loss)
    )
    assert exact.abs().max() > 0.1
    torch.testing.assert_close(update, exact, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "is_clipped"),
    [(1.5, 2.0, -2.4, True), (1.5, -2.0, 3.0, False), (0.5, -2.0, 1.6, True), (0.5, 2.0, -1.0, False)],
)
def test_the_ratio_is_clipped_only_where_that_is_pessimistic(ratio, advantage, loss, is_clipped):
    log_probs, mask = torch.tensor([[ratio, 9.0]]).log(), torch.tensor([[True, False]])
    value, clipped = clipped_loss(log_probs, torch.zeros(1, 2), torch.tensor([advantage]), mask, 0.2)
    assert value.item() == pytest.approx(loss)
    assert clipped.tolist() == [[is_clipped, False]]


@pytest.mark.parametrize("family", [tiny.blip, tiny.smolvlm])
def test_ppo_learns_a_toy_reward(tmp_path, family):
    trainer = trainer_for(tmp_path, family=family, max_steps=50, beta=0.0, num_generations=16)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert rewards[0] < 0.2 and rewards[-1] > 0.8


def test_ppo_learns_a_different_caption_for_each_photo(tmp_path):
    photos = [Example(PHOTOS[0].photo, ["dog"]), Example(PHOTOS[1].photo, ["cat"])]

    def names_it(completions, references, **_):
        return [float(text.split()[:1] == wanted) for text, wanted in zip(completions, references, strict=True)]

    settings = {"per_device_train_batch_size": 2, "num_generations": 64, "max_completion_length": 1, "beta": 0.1}
    trainer = trainer_for(tmp_path, names_it, photos=photos, max_steps=120, **settings)
    trainer.train()
    assert trainer.captioner.caption([example.photo for example in photos], 1) == ["dog", "cat"]


def test_kl_starts_at_zero_despite_dropout_and_beta_holds_it_down(tmp_path):
    free, held = (trainer_for(tmp_path, max_steps=30, beta=beta, num_generations=16) for beta in (0.0, 2.0))
    free.train()
    held.train()
    assert logged(free, "kl")[0] == pytest.approx(0, abs=1e-5)
    assert logged(held, "kl")[-1] < logged(free, "kl")[-1] / 3


def test_one_rollout_serves_every_pass(tmp_path):
    calls = []

    def counting(completions, trainer_state, **_):
        calls.append(trainer_state.global_step)
        return is_long(completions)

    trainer = trainer_for(tmp_path, counting, max_steps=6, num_iterations=3, learning_rate=3e-2)
    trainer.train()
    rewards, clipped = logged(trainer, "reward"), logged(trainer, "clip_fraction")
    assert calls == [0, 3]
    assert rewards[0] == rewards[1] == rewards[2] != rewards[3]
    assert clipped[0] == clipped[3] == 0 < clipped[2]


def test_no_pass_repeats_a_photos_work_for_its_captions(tmp_path):
    trainer = trainer_for(tmp_path, is_long, max_steps=2)
    rows = {"vision": [], "policy": [], "reference": []}
    modules = {
        "vision": trainer.model.vision_model.embeddings,
        "policy": trainer.model.text_decoder.bert.encoder.layer[0].crossattention.self.key,
        "reference": trainer._reference.model.text_decoder.bert.encoder.layer[0].crossattention.self.key,
    }
    for name, module in modules.items():
        module.register_forward_hook(lambda *call, name=name: rows[name].append(len(call[2])))
    trainer.train()
    assert rows == {"vision": [4], "policy": [4, 4, 4], "reference": [4]}  # The policy samples, then takes two steps.


def test_rewards_are_mixed_by_weight(tmp_path):
    rewards = [lambda completions, value=value, **_: [value] * len(completions) for value in (2.0, 10.0)]
    trainer = trainer_for(tmp_path, rewards, reward_weights=[0.5, -1.0], max_steps=1)
    trainer.train()
    assert logged(trainer, "reward") == [-9.0]


def test_a_reward_of_none_is_masked_as_trl_masks_it(tmp_path):
    def every_other(completions, **_):
        return [None if at % 2 else -3.0 for at in range(len(completions))]

    async def always(completions, **_):
        return [1.0] * len(completions)

    alone, mixed = (trainer_for(tmp_path, rewards, max_steps=1) for rewards in (every_other, [every_other, always]))
    alone.train()
    mixed.train()
    assert (logged(alone, "reward"), logged(alone, "ignored_captions"), logged(alone, "loss")) == ([-3], [0.5], [0])
    assert (logged(mixed, "reward"), logged(mixed, "ignored_captions")) == ([-0.5], [0])


def test_a_reward_gets_the_datasets_columns_and_trls_loggers(tmp_path):
    def by_price(completions, price, image, log_metric, log_extra, **_):
        assert [Photo(picture).key for picture in image] == [keys[int(cell)] for cell in price]
        log_metric("highest", max(map(float, price)))
        log_extra("price", price)
        return list(map(float, price))

    keys = [example.photo.key for example in PHOTOS]
    for seed in range(4):
        tiny.picture(seed).save(tmp_path / f"{seed}.png")
    (tmp_path / "photos.csv").write_text("image,price\n" + "".join(f"{seed}.png,{seed}\n" for seed in range(4)))
    trainer = trainer_for(tmp_path, by_price, photos=load_photo_set(tmp_path / "photos.csv"), max_steps=1)
    trainer.train()
    rows = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert logged(trainer, "highest") == [3] and logged(trainer, "reward") == [1.5]
    assert len(rows) == 32 and all(float(row["price"]) == row["reward"] for row in rows)


def test_the_detail_reward_counts_each_word_once():
    completions = ["", "A dog and a dog.", [{"role": "assistant", "content": "a red dog runs"}]]
    assert detail_reward(completions) == pytest.approx([0, math.log(2), math.log(4)])


def test_the_repetition_reward_charges_a_repeated_phrase_once():
    looping = [{"role": "assistant", "content": "a red hat and a red hat and a red hat"}]
    assert repetition_reward(["a dog in a field", "", looping]) == [0, 0, -1]


@pytest.mark.parametrize("value", [1.0, float("nan"), float("inf")])
def test_constant_or_non_finite_rewards_leave_the_weights_alone(tmp_path, value):
    trainer = trainer_for(tmp_path, lambda completions, **_: [value] * len(completions), beta=0.0)
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), tiny.make(tiny.blip)[0].state_dict(), atol=0, rtol=0)


def test_a_step_with_non_finite_gradients_is_skipped_and_the_next_is_taken(tmp_path, caplog):
    trainer = trainer_for(tmp_path, is_long, max_steps=2, num_iterations=1)
    weight, seen = trainer.model.text_decoder.cls.predictions.transform.dense.weight, []
    start = weight.detach().clone()

    def spoil_once(gradient):
        seen.append(weight.detach().clone())
        return gradient * torch.nan if len(seen) == 1 else gradient

    weight.register_hook(spoil_once)
    trainer.train()
    assert "Step 1 had non-finite gradients" in caplog.text
    assert seen[1].equal(start) and not weight.equal(start)
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_a_photo_that_breaks_during_the_run_is_skipped_and_counted(tmp_path):
    trainer = trainer_for(tmp_path, photos=[*PHOTOS[:3], Example(Photo(b"not a photo"), [])], max_steps=1)
    trainer.train()
    assert logged(trainer, "ignored_captions") == [0.25]


@pytest.mark.parametrize(
    ("setting", "value"), [("num_generations", 1), ("num_iterations", 0), ("temperature", 0.0), ("beta", -1.0)]
)
def test_impossible_settings_are_refused(tmp_path, setting, value):
    with pytest.raises(InputError, match=setting):
        trainer_for(tmp_path, **{setting: value})


def test_adaptive_beta_pulls_the_kl_toward_its_target(tmp_path):
    low, high = (trainer_for(tmp_path, max_steps=30, target_kl=kl, num_generations=16) for kl in (0.01, 100.0))
    low.train()
    high.train()
    assert logged(high, "beta")[:4] == pytest.approx([0.1, 0.1, 0.09, 0.09])
    assert logged(low, "beta")[-1] > 0.2 and logged(low, "kl")[-1] < logged(high, "kl")[-1]


def _train_on_fixed_samples(folder, batch_size, **more):
    """Each photo always gets the same captions, of unequal length, whichever process holds it."""
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_completion_length": 12, "target_kl": 0.1}
    trainer = trainer_for(folder, is_long, per_device_train_batch_size=batch_size, **settings, **more)
    start = adapt(*tiny.make(tiny.blip))

    def sample(photos, copies, length, *_):
        parts = [
            start.sample([p], copies, length, 1.0, torch.Generator().manual_seed(int(p.key[:8], 16))) for p in photos
        ]
        tokens, mask = (
            pad_sequence([row for part in parts for row in getattr(part, n)], True) for n in ("tokens", "mask")
        )
        assert len(mask.sum(1).unique()) > 1
        return Samples(tokens, mask, None, [text for part in parts for text in part.texts])

    trainer.captioner.sample = sample
    trainer.train()
    return trainer


def test_accumulation_makes_the_same_update_as_a_larger_batch(tmp_path):
    whole = _train_on_fixed_samples(tmp_path, 4).model.state_dict()
    accumulated = _train_on_fixed_samples(tmp_path, 2, gradient_accumulation_steps=2).model.state_dict()
    torch.testing.assert_close(accumulated, whole, atol=1e-5, rtol=0)
    assert (
        max((whole[name] - weight).abs().max() for name, weight in tiny.make(tiny.blip)[0].state_dict().items()) > 1e-2
    )


def _two_process_run(folder, reward_folder, ratings):
    torch.set_num_threads(1)
    fixed = _train_on_fixed_samples(folder, 2)
    # The photos do not divide evenly, one is unreadable, and the monitor shares out 17 photos.
    photos = [*PHOTOS, Example(Photo(b"not a photo"), [])]
    uneven = trainer_for(folder, is_long, per_device_train_batch_size=2, photos=photos, max_steps=6)
    probes = [Example(Photo(tiny.picture(seed)), [tiny.sentence(seed)]) for seed in range(17)]
    RewardMonitor(VQARReward.from_pretrained(reward_folder), ratings, probes, every=3).attach(uneven)
    uneven.train()
    found = {"fixed": fixed.model.state_dict(), "uneven": uneven.model.state_dict(), "world": uneven.args.world_size}
    torch.save(found | {"figures": logged(uneven, "eval_cider")}, folder / f"{uneven.args.process_index}.pt")


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory, reward_folder, other_ratings):
    folder = tmp_path_factory.mktemp("two")
    # A forked copy of this process would inherit its thread pools and Accelerate's one-process state.
    work = _two_process_run, (folder, reward_folder, other_ratings)
    launcher = multiprocessing.get_context("spawn").Process(target=debug_launcher, args=work)
    launcher.start()
    launcher.join()
    assert launcher.exitcode == 0
    ranks = [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]
    assert [rank["world"] for rank in ranks] == [2, 2]
    return folder, ranks


def test_two_processes_make_the_same_update_as_one(two_processes, tmp_path):
    alone, start = _train_on_fixed_samples(tmp_path, 4).model.state_dict(), tiny.make(tiny.blip)[0].state_dict()
    torch.testing.assert_close(two_processes[1][0]["fixed"], alone, atol=1e-5, rtol=0)
    assert max((alone[name] - weight).abs().max() for name, weight in start.items()) > 1e-2


def test_two_processes_stay_in_step_on_uneven_and_unreadable_photos(two_processes):
    folder, (first, second) = two_processes
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert [json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines()] == [*range(7)]
    assert len((folder / "samples.jsonl").read_text().splitlines()) == 3 * 17
    assert (folder / "best" / "model.safetensors").exists()
