"""A run's output folder: never overwritten unasked, and resumed only from a whole checkpoint."""

import json
import re
from contextlib import suppress
from pathlib import Path

from accelerate import PartialState
from transformers import TrainerState, TrainingArguments

from vqar_reward.errors import InputError
from vqar_reward.files import Inputs, holds, reserve
from vqar_trainers.core.record import RunRecord, files_in

# What a run writes as it goes. TRL's trainers write a card with each checkpoint.
_LOGS = "metrics.jsonl samples.jsonl completions.jsonl report.html README.md".split()
_MODEL_FILES = """
    config.json generation_config.json model.safetensors model.safetensors.index.json training_args.bin
    adapter_config.json adapter_model.safetensors vqar_tuning.json
    processor_config.json preprocessor_config.json tokenizer.json tokenizer_config.json chat_template.jinja
""".split()
# A run may replace these, or they may be taken for its own. They are never deleted for their names.
_LOOKALIKES = [*_LOGS, *_MODEL_FILES, "checkpoint-*", "best", "best.partial", "model*.safetensors*"]
# Runs kept no record at first. These are the paths that one could write.
_MODEL = "|".join([*map(re.escape, _MODEL_FILES), r"model-\d{5}-of-\d{5}\.safetensors|README\.md"])
_BESIDE_A_MODEL = r"""
    (trainer_state|figures|entropy_ctrl_state|vocab|special_tokens_map|added_tokens|video_preprocessor_config)\.json
    |(optimizer|scheduler|scaler)\.(pt|bin) |rng_state(_\d+)?\.pth |rollout-.+\.safetensors |(vocab|merges)\.txt
    |(tokenizer|spiece)\.model |latest |zero_to_fp32\.py |pytorch_model_fsdp.* |(ref|global_step\d+|optimizer_\d+)/.+
"""
_UNRECORDED = re.compile(
    rf"{'|'.join(map(re.escape, _LOGS))}|{_MODEL}|(checkpoint-\d+|best|best\.partial)/({_MODEL}|{_BESIDE_A_MODEL})",
    re.VERBOSE,
)


def reserve_output_dir(output_dir: str, resume: str | None, overwrite: bool, inputs: Inputs) -> str | None:
    """Refuse a folder where the run would replace an input or another's file, and find the checkpoint to resume from.

    Nothing is deleted here: `start_output_dir` does that once the inputs have proved good.
    """
    folder = Path(output_dir)
    inputs = [name for name in inputs if name]
    if folder.is_file():
        raise InputError(f"--output_dir {folder} is a file. Name a folder.")
    configs = [Path(name, config) for name in inputs for config in ("config.json", "adapter_config.json")]
    run_files = _own_files(folder)
    lookalikes = _lookalikes(folder)
    reserve([*lookalikes, *run_files, folder / "config.json"], inputs + configs, lambda _: True)
    # A run that goes on here deletes nothing, so only the names that it writes are at risk.
    goes_on = resume == "latest" or (resume is not None and Path(resume).resolve().parent == folder.resolve())
    at_risk = [folder / name for name in (*_LOGS, *_MODEL_FILES)] if goes_on else lookalikes
    if others := files_in(at_risk) - run_files:
        raise InputError(f"{min(others)} exists, and this command did not write it. Choose another output, or move it.")
    if resume and overwrite:
        raise InputError("--resume_from_checkpoint and --overwrite_output_dir contradict each other. Pass one.")
    newest = _newest_checkpoint(folder)
    if resume == "latest":
        if newest is None:
            raise InputError(f"{folder} holds no whole checkpoint to resume from. Start the run afresh.")
        return str(newest)
    if resume and _saved_step(Path(resume)) is None:
        raise InputError(f"{resume} is not a whole checkpoint. `--resume_from_checkpoint latest` finds the newest one.")
    if resume and goes_on and newest and not newest.samefile(resume):
        raise InputError(f"{newest} is later than {resume}. Resume from `latest`, or into another --output_dir.")
    if run_files and not overwrite and not goes_on:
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


def start_output_dir(output_dir: str, overwrite: bool) -> None:
    """Begin the run's record. With `overwrite`, first delete an earlier run's files, and nothing else."""
    state = PartialState()
    folder = Path(output_dir)
    state.wait_for_everyone()
    if state.is_main_process:
        run_files = _own_files(folder)
        record = RunRecord(folder)
        record.start(run_files)  # A run from before there were records could not be told by what is left of it.
        if overwrite:
            _delete(run_files, folder)
        kept = set() if overwrite else run_files
        record.start([*kept, *(folder / name for name in _LOGS)])
    state.wait_for_everyone()


def _delete(files: set[Path], folder: Path) -> None:
    # What marks a model or a checkpoint as whole goes first, so that a killed run cannot leave one with parts missing.
    for path in sorted(files, key=lambda path: not path.name.endswith(("config.json", "trainer_state.json"))):
        path.unlink()
    subfolders = {parent for path in files for parent in path.relative_to(folder).parents[:-1]}
    for subfolder in sorted(subfolders, reverse=True):  # the innermost first
        with suppress(OSError):  # It holds something else.
            (folder / subfolder).rmdir()


def _own_files(folder: Path) -> set[Path]:
    record = RunRecord(folder)
    if record.exists():
        files = record.files()
    else:
        candidates = files_in(_lookalikes(folder)) if _holds_a_run(folder) else set()
        files = {path for path in candidates if _UNRECORDED.fullmatch(path.relative_to(folder).as_posix())}
    # People keep their own notes under this name. Model cards, ours and the libraries', name a library.
    return {path for path in files if path != folder / "README.md" or holds(path, "\nlibrary_name: ")}


def _lookalikes(folder: Path) -> list[Path]:
    return [path for pattern in _LOOKALIKES for path in folder.glob(pattern)]


def _holds_a_run(folder: Path) -> bool:
    """The monitor starts its two logs before the first step, and a trainer of ours names itself in its arguments."""
    arguments = [folder / "training_args.bin", *folder.glob("checkpoint-*/training_args.bin")]
    monitored = all((folder / name).exists() for name in ("metrics.jsonl", "samples.jsonl"))
    return monitored or any(holds(path, "vqar_trainers") for path in arguments)


def _newest_checkpoint(folder: Path) -> Path | None:
    by_step = {}
    for path in folder.glob("checkpoint-*"):
        step = _saved_step(path)
        if step is not None:
            by_step[step] = path
    return by_step[max(by_step)] if by_step else None


def _saved_step(checkpoint: Path) -> int | None:
    """Trainer writes its state last, so a checkpoint is whole exactly when that file is."""
    try:
        return json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]
    except (OSError, ValueError):
        return None
