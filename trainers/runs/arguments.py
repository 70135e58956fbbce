"""The flags that recipes share, parsed as TRL parses them."""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import trl
import yaml

from vqar_reward.data.sources import Source
from vqar_reward.errors import InputError
from vqar_reward.scorers.second_siglip import SECOND_SIGLIP
from vqar_trainers.core.trainer_config import option

# They decode photos ahead of the training. A user's script has none unasked, as it may lack a `__main__` guard.
LOADER_WORKERS = 2


@dataclass
class DataArguments:
    dataset_name: str | None = option(
        None, "A folder of photos, Flickr8k folder, COCO JSON file, table or Hub dataset."
    )
    dataset_config: str | None = option(None, "The Hub dataset's configuration.")
    dataset_train_split: str = option("train", "The split of a Hub dataset or Flickr8k folder to train on.")
    images: str | None = option(None, "The folder that photo names in a COCO file or a table are relative to.")
    eval_photos: int = option(64, "How many photos to keep out of training and caption as the run goes.")
    skip_unreadable: bool = option(False, "Leave out missing and unreadable photos instead of refusing to start.")
    overwrite_output_dir: bool = option(False, "Delete the run that --output_dir holds, and start again.")
    dry_run: bool = option(False, "Check the inputs, take two steps, and report the batch, memory and hours.")
    cpu_threads: int | None = option(None, "For a run on the CPU. By default every core, if it is the only process.")
    image_column: str | None = option(None, "By default image, file_name or the like.")
    caption_column: str | None = option(None, "By default caption, text or the like.")
    annotations: str | None = option(None, "A COCO file that gives the photo for each id.")
    rows: str | None = option(None, "Where a JSON file has its list of rows, such as result.items.")
    sheet: str | None = option(None, "The sheet to read, of an Excel file that has several.")
    header: str | None = option(None, "For a table with none: its columns, such as caption,image.")
    encoding: str | None = option(None, "Of text that is not UTF-8, such as cp1252 or utf-16.")
    quoting: bool = option(True, "Without it, a table's double quotes are plain text.")
    one_caption_per_file: bool = option(False, "A .txt beside a photo is one caption, and not one on each line.")
    one_caption_per_line: bool = option(False, "Each line of a table's cell is a caption of its own.")

    def source(self, name: str) -> Source:
        shared = "image_column caption_column annotations rows sheet header encoding quoting".split()
        shared += ["one_caption_per_file", "one_caption_per_line"]
        options = {flag: getattr(self, flag) for flag in shared}
        return Source(name, self.images, self.dataset_train_split, self.dataset_config, **options)


@dataclass
class ModelArguments(trl.ModelConfig):
    dtype: str | None = option(None, "The weights' dtype. By default float32, or bfloat16 for LoRA's frozen base.")
    lora_task_type: str | None = option(None, "Leave unset: peft's task wrappers do not fit captioners.")


@dataclass
class RewardArguments:
    reward_name_or_path: str = option(
        "strict", "Whose grade to train on: strict, fast, cosine, a folder, a Hub id or a URL."
    )
    reward_in_4bit: bool = option(False, "For a judge as the reward: keep its language model in 4 bits.")
    by_claims: bool = option(False, "Refuse a reward that does not check claims.")
    false_claim_cost: float | None = option(None, "What an error costs, as a multiple of its fitted price.")
    witness_name_or_path: str | None = option(
        None, "A judge or a strict reward, with which the monitor counts true and false claims."
    )
    heldout_ratings: str | None = option(None, "A ratings table or Flickr8k folder to track rho and calibration on.")
    heldout_images: str | None = option(None, "The folder that photo names in --heldout_ratings are relative to.")
    pessimism: float = option(0.0, "Lower each reward by this many standard deviations of the heads' logits.")
    brevity_weight: float = option(10.0, "The most that a caption loses for being shorter than the starting model's.")
    detail_weight: float = option(0.0, "Add this times log(1 + distinct content words). Cosine needs about 2.")
    object_weight: float = option(0.0, "Add this for each of the photo's 16 object labels that a caption names.")
    repetition_weight: float = option(0.0, "Take this off the reward of a caption that repeats a phrase.")
    instances: str | None = option(None, "A COCO instances file with the photos' objects, to track CHAIR.")
    judge_name_or_path: str = option(SECOND_SIGLIP, "The SigLIP that measures specificity, for best/ and the alarm.")
    sentiment_model: str | None = option(None, "A three-class or NLI model, to track the samples' strong sentiment.")
    embedding_model: str | None = option(None, "Such as google-bert/bert-base-uncased, to track their variability.")
    keep_best: bool = option(True, "Keep the captioner with the most specific captions and no alarm in best/.")
    stop_on_alarm: bool = option(False, "End the run when the monitor finds that captions have degenerated.")


class _Parser(trl.TrlParser):
    def error(self, message: str) -> NoReturn:  # argparse would print the usage of 150 flags first.
        raise InputError(f"{message}. See --help.")


def parse(groups: Sequence[type], argv: Sequence[str] | None, **defaults: Any) -> tuple[Any, ...]:
    """One dataclass for each group. Flags override `--config FILE.yaml`, which overrides `defaults`."""
    parser, flags, unknown = _prepare(groups, argv, defaults)
    if unknown:
        raise InputError(f"The --config file sets '{unknown[0][2:]}', which is not a setting. See --help.")
    try:
        return parser.parse_args_into_dataclasses(flags, look_for_args_file=False)[: len(groups)]  # less --config
    except ValueError as error:
        raise InputError(str(error)) from error


def peek(groups: Sequence[type], argv: Sequence[str] | None) -> argparse.Namespace:
    """The values as given, before `TrainingArguments` sets up devices from them. `parse` checks the rest."""
    parser, flags, _ = _prepare(groups, argv, {})
    return parser.parse_known_args([flag for flag in flags if flag not in ("-h", "--help")])[0]


def given_flags(groups: Sequence[type], argv: Sequence[str] | None, names: Collection[str]) -> set[str]:
    """Those of `names` that the command line or the --config file sets."""
    parser, flags, _ = _prepare(groups, argv, dict.fromkeys(names))
    values, _ = parser.parse_known_args(flags)
    return {name for name in names if getattr(values, name) is not None}


def _prepare(
    groups: Sequence[type], argv: Sequence[str] | None, defaults: dict[str, Any]
) -> tuple[_Parser, list[str], list[str]]:
    """The parser, the flags for it, and the settings in the file that it does not know."""
    config_parser = _Parser(add_help=False, allow_abbrev=False)
    config_parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="Settings, named as the flags are.")
    known_args, flags = config_parser.parse_known_args(argv)
    parser = _Parser(list(groups), usage=argparse.SUPPRESS, parents=[config_parser])
    settings = defaults | (_read_yaml(known_args.config) if known_args.config else {})
    return parser, flags, parser.set_defaults_with_config(**settings)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold `name: value` lines.")
    return settings
