"""The `README.md` of a tuned captioner."""

from pathlib import Path

import jinja2
from peft import PeftModel
from transformers import Trainer

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("vqar_trainers.runs", "."), trim_blocks=True)
_SETTINGS = ("learning_rate", "beta", "temperature", "num_generations", "num_iterations", "train_batch_size", "seed")


def write_card(trainer: Trainer, reward: str, dataset: str) -> None:
    history, base = trainer.state.log_history, trainer.model.config.name_or_path
    measured = [entry for entry in history if "eval_reward" in entry] or [{}]
    first, last = measured[0], measured[-1]
    card = _TEMPLATES.get_template("card.md").render(
        base=base,
        base_is_on_hub=not Path(base).exists(),
        lora=isinstance(trainer.model, PeftModel),
        method=type(trainer).__name__.removesuffix("Trainer"),
        steps=trainer.state.global_step,
        reward=reward,
        settings={"dataset_name": dataset} | {name: getattr(trainer.args, name) for name in _SETTINGS},
        figures={name: (first[name], last[name]) for name in first if name.startswith("eval_") and name in last},
        alarm_steps=[entry["step"] for entry in history if entry.get("alarm")],
    )
    Path(trainer.args.output_dir, "README.md").write_text(card + "\n", encoding="utf-8")
