"""The `README.md` of a tuned captioner."""

import re
from pathlib import Path
from typing import Any

import jinja2
from peft import PeftModel
from transformers import Trainer

from vqar_reward.captioning.prompts import CHAT_PROMPT, MAX_NEW_TOKENS, is_chat, prompt_for, without_thinking

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("vqar_trainers.core", "."), trim_blocks=True)
_SETTINGS = ("learning_rate", "beta", "temperature", "num_generations", "num_iterations", "train_batch_size", "seed")


def model_card(trainer: Trainer, reward: str | None, dataset: str | None) -> str:
    """It may be published, so it names a local folder by its last part alone."""
    history = trainer.state.log_history
    base = trainer.model.config.name_or_path
    measured = [entry for entry in history if "eval_reward" in entry] or [{}]
    first, last = measured[0], measured[-1]
    settings = {"dataset_name": dataset and without_folders(dataset)}
    settings |= {name: getattr(trainer.args, name, None) for name in _SETTINGS}
    card = _TEMPLATES.get_template("captioner_card.md").render(
        **_usage(trainer),
        base=base,
        base_is_on_hub=not Path(base).exists(),
        lora=isinstance(trainer.model, PeftModel),
        method=type(trainer).__name__.removesuffix("Trainer"),
        steps=trainer.state.global_step,
        reward=reward and without_folders(reward),
        base_name=without_folders(base),
        settings={name: value for name, value in settings.items() if value is not None},
        figures={name: (first[name], last[name]) for name in first if name.startswith("eval_") and name in last},
        alarm_steps=[entry["step"] for entry in history if entry.get("alarm")],
    )
    return card + "\n"


def _usage(trainer: Trainer) -> dict[str, Any]:
    """What the card's snippet needs to caption a photo as the trainer does."""
    model = trainer.model
    processor = trainer.processing_class
    usage = {"max_new_tokens": getattr(trainer.args, "max_completion_length", None) or MAX_NEW_TOKENS}
    if not hasattr(processor, "tokenizer"):  # Any `Trainer` can be monitored, also one that was given no processor.
        return usage
    if is_chat(model, processor):
        prompt = prompt_for(model, processor, None) or CHAT_PROMPT
        return usage | {"family": "chat", "prompt": prompt, "thinks": bool(without_thinking(processor))}
    if model.config.model_type == "blip":
        return usage | {"family": "blip", "prompt": prompt_for(model, processor, None)}
    return usage


def without_folders(text: str) -> str:
    """Cut each absolute path in `text` down to its last part. A comma ends a path."""
    return re.sub(r"(?<!\S)(?:[A-Za-z]:)?[/\\][^,]*[/\\](?=[^,])", "", text)
