"""A tuned captioner on the disk, whole or not at all, and on the Hub without the run's photos and paths."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import Trainer
from transformers.trainer_utils import HubStrategy

from vqar_reward import internals
from vqar_reward.files import move_in
from vqar_reward.hub import upload
from vqar_trainers.core.captioner_card import model_card
from vqar_trainers.core.record import RunRecord, files_in

_DRAFT = ".model.writing"


@contextmanager
def writing_model(folder: str | Path) -> Iterator[None]:
    """torch and safetensors each report a full disk in a way of their own."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise OSError(
            f"Cannot save to {folder}, whose disk has {shutil.disk_usage(folder).free >> 20:,} MB free ({cause}). Make "
            "room, and then `--resume_from_checkpoint latest` continues from the newest whole checkpoint."
        ) from error


def save_model(trainer: Trainer, folder: Path, texts: Mapping[str, str]) -> None:
    """Save the model with `texts`, by file name. Every process must call this, since weights may be sharded."""
    draft = _write_draft(trainer, texts)
    if trainer.args.should_save:
        RunRecord(trainer.args.output_dir).add(folder / path.relative_to(draft) for path in files_in([draft]))
        folder.mkdir(exist_ok=True)
        is_adapter = (draft / "adapter_config.json").exists()
        move_in(draft, folder, "adapter_config.json" if is_adapter else "config.json")
        draft.rmdir()
    trainer.accelerator.wait_for_everyone()


def push_model_only(trainer: Trainer, reward: str | None = None, dataset: str | None = None) -> None:
    """Make `trainer.push_to_hub` upload the model and its card. `Trainer` would upload all of the output folder."""

    def push_to_hub(commit_message: str | None = "End of training", **overrides: Any) -> Any:
        args = trainer.args
        draft = _write_draft(trainer, {"README.md": model_card(trainer, reward, dataset)})
        try:
            if not trainer.is_world_process_zero():
                return None
            (draft / "training_args.bin").unlink(missing_ok=True)  # It holds the run's paths.
            options = {"private": args.hub_private_repo, "token": args.hub_token, "revision": args.hub_revision}
            options |= {name: overrides[name] for name in options if overrides.get(name) is not None}
            repo_id = args.hub_model_id or Path(args.output_dir).absolute().name
            return upload(str(draft), repo_id, commit_message=commit_message, **options)
        finally:
            if args.should_save:
                shutil.rmtree(draft)

    trainer.push_to_hub = push_to_hub
    trainer.args.hub_strategy = HubStrategy.END  # The others upload the folder at every checkpoint.


def _write_draft(trainer: Trainer, texts: Mapping[str, str]) -> Path:
    draft = Path(trainer.args.output_dir, _DRAFT)
    if trainer.args.should_save:
        shutil.rmtree(draft, ignore_errors=True)  # what a killed run left
    with writing_model(trainer.args.output_dir):
        internals.save_without_pushing(trainer, str(draft))
    if trainer.args.should_save:
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8")
    return draft
