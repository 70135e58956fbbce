"""What PPO does for a user who names only a captioner and photos."""

import json
from types import SimpleNamespace

import pytest
import torch

from vqar_trainers import brevity_reward
from vqar_trainers.runs import ppo_defaults

UNNAMED = dict.fromkeys(["learning_rate", "max_completion_length", "num_generations", "per_device_train_batch_size"])


def settings_of(folder):
    return vars(torch.load(folder / "training_args.bin", weights_only=False))


def test_blip_gets_an_adapter_and_the_settings_for_one_liners_and_resumes_with_them(run):
    run(**UNNAMED, max_steps=2, beta=0.5)
    folder = run(**UNNAMED, max_steps=4, beta=0.5, resume_from_checkpoint="latest")
    expected = ppo_defaults.ONE_LINERS | {"max_steps": 4, "beta": 0.5}
    assert (folder / "adapter_config.json").exists() and expected.items() <= settings_of(folder).items()


@pytest.mark.parametrize(
    ("flags", "prompt", "tokens"),
    [
        ({}, ppo_defaults.PARAGRAPH_PROMPT, 96),
        ({"prompt": "a dog"}, "a dog", 96),
        ({"max_completion_length": 6}, "", 6),
    ],
)
def test_a_chat_model_writes_paragraphs_if_it_has_room(run, verifier_folder, flags, prompt, tokens):
    folder = run(**UNNAMED | flags, model_name_or_path=verifier_folder, max_steps=1)
    tuning = json.loads((folder / "vqar_tuning.json").read_text())
    assert (tuning["prompt"], tuning["max_new_tokens"]) == (prompt, tokens)


@pytest.mark.parametrize(("flags", "rate"), [({"learning_rate": 1e-5}, 1e-5), ({"use_peft": False}, 5e-6)])
def test_a_whole_model_never_gets_the_settings_of_an_adapter(run, flags, rate):
    folder = run(**{"learning_rate": None} | flags, max_steps=1)
    settings = settings_of(folder)
    assert (folder / "model.safetensors").exists() and (settings["learning_rate"], settings["beta"]) == (rate, 0.1)


def test_brevity_is_charged_against_the_starting_models_length():
    state = SimpleNamespace(log_history=[{"loss": 1.0}, {"eval_words": 10.0}, {"eval_words": 2.0}])
    captions = ["dog " * count for count in (0, 2, 8, 30)]
    assert brevity_reward(captions, state) == [-1, -0.75, 0, 0]
    assert brevity_reward(captions, SimpleNamespace(log_history=[])) == [0] * 4
