"""A run's output folder: never overwritten unasked, and resumed only from a whole checkpoint."""

import json
import shutil
from pathlib import Path

from accelerate import PartialState
from transformers import TrainerState, TrainingArguments

from vqar_reward.errors import InputError
from vqar_reward.files import Inputs, claim, holds

_RUN_FILES = """
    checkpoint-* best best.partial README.md report.html metrics.jsonl samples.jsonl completions.jsonl training_args.bin
    config.json generation_config.json model*.safetensors* adapter_config.json adapter_model.safetensors
    processor_config.json preprocessor_config.json tokenizer.json tokenizer_config.json chat_template.jinja
""".split()


def claim_output_dir(output_dir: str, resume: str | None, overwrite: bool, inputs: Inputs) -> str | None:
    """Refuse a folder where the run would replace an input or another's file, and find the checkpoint to resume from.

    Nothing is deleted here: `Run.train` does that once the inputs have proved good.
    """
    folder, inputs = Path(output_dir), [name for name in inputs if name]
    if folder.is_file():
        raise InputError(f"--output_dir {folder} is a file. Name a folder.")
    configs = [Path(name, config) for name in inputs for config in ("config.json", "adapter_config.json")]
    is_run = _holds_a_run(folder)
    claim([*_run_files(folder), folder / "config.json"], inputs + configs, lambda path: is_run and _fits_a_run(path))
    if resume and overwrite:
        raise InputError("--resume_from_checkpoint and --overwrite_output_dir contradict each other. Pass one.")
    newest = _newest_checkpoint(folder)
    if resume == "latest":
        if newest is None:
            raise InputError(f"{folder} holds no whole checkpoint to resume from. Start the run afresh.")
        return str(newest)
    if resume and _saved_step(Path(resume)) is None:
        raise InputError(f"{resume} is not a whole checkpoint. `--resume_from_checkpoint latest` finds the newest one.")
    continues_here = resume is not None and Path(resume).resolve().parent == folder.resolve()
    if resume and continues_here and newest and not newest.samefile(resume):
        raise InputError(f"{newest} is later than {resume}. Resume from `latest`, or into another --output_dir.")
    if _run_files(folder) and not overwrite and not continues_here:
        raise InputError(
            f"{folder} already holds a run. Choose another --output_dir, continue it with "
            "`--resume_from_checkpoint latest`, or replace it with --overwrite_output_dir."
        )
    return resume


def finished_state(checkpoint: str, args: TrainingArguments) -> TrainerState | None:
    """Trainer would take one step more than --max_steps from such a checkpoint."""
    state = TrainerState.load_from_json(Path(checkpoint, "trainer_state.json"))
    finished = state.global_step >= args.max_steps if args.max_steps > 0 else state.epoch >= args.num_train_epochs
    return state if finished else None


def clear_output_dir(output_dir: str) -> None:
    """Delete an earlier run's files, and nothing else in the folder."""
    state = PartialState()
    state.wait_for_everyone()
    if state.is_main_process:
        # A model's config goes first, so that a killed run cannot leave one that loads with weights missing.
        for path in sorted(_run_files(Path(output_dir)), key=lambda path: "config" not in path.name):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    state.wait_for_everyone()


def _holds_a_run(folder: Path) -> bool:
    """The monitor starts its two logs before the first step, and a trainer of ours names itself in its arguments."""
    arguments = [folder / "training_args.bin", *folder.glob("checkpoint-*/training_args.bin")]
    monitored = all((folder / name).exists() for name in ("metrics.jsonl", "samples.jsonl"))
    return monitored or any(holds(path, "vqar_trainers") for path in arguments)


def _fits_a_run(path: Path) -> bool:
    """People keep their own notes under this name. Model cards, ours and the libraries', name a library."""
    return path.name != "README.md" or holds(path, "\nlibrary_name: ")


def _run_files(folder: Path) -> list[Path]:
    return [path for pattern in _RUN_FILES for path in folder.glob(pattern)]


def _newest_checkpoint(folder: Path) -> Path | None:
    whole = {step: path for path in folder.glob("checkpoint-*") if (step := _saved_step(path)) is not None}
    return whole[max(whole)] if whole else None


def _saved_step(checkpoint: Path) -> int | None:
    """Trainer writes its state last, so a checkpoint is whole exactly when that file is."""
    try:
        return json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
    except (OSError, ValueError):
        return None
