"""The flags that recipes share, parsed as TRL parses them."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import trl
import yaml

from vqar_reward.errors import InputError
from vqar_trainers.trainer import option


@dataclass
class DataArguments:
    dataset_name: str | None = option(None, "A folder of photos, Flickr8k folder, COCO JSON file, table or Hub dataset.")
    dataset_config: str | None = option(None, "The Hub dataset's configuration.")
    dataset_train_split: str = option("train", "The split of a Hub dataset or Flickr8k folder to train on.")
    images: str | None = option(None, "The folder that photo names in a COCO file or a table are relative to.")
    eval_photos: int = option(64, "How many photos to keep out of training and caption as the run goes.")
    skip_unreadable: bool = option(False, "Leave out missing and unreadable photos instead of refusing to start.")
    overwrite_output_dir: bool = option(False, "Delete the run that --output_dir holds, and start again.")


@dataclass
class ModelArguments(trl.ModelConfig):
    lora_task_type: str | None = option(None, "Leave unset: peft's task wrappers do not fit captioners.")


class _Parser(trl.TrlParser):
    def error(self, message: str) -> NoReturn:  # argparse would print the usage of 150 flags first.
        raise InputError(f"{message}. See --help.")


def parse(groups: Sequence[type], argv: Sequence[str] | None, **defaults: Any) -> tuple[Any, ...]:
    """One dataclass for each group. Flags override `--config FILE.yaml`, which overrides `defaults`."""
    parser = _Parser(list(groups), usage=argparse.SUPPRESS)
    parser.set_defaults_with_config(**defaults)
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[-1:] == ["--config"]:
        raise InputError("--config needs the path of a YAML file.")
    try:
        return tuple(parser.parse_args_and_config(argv))
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(str(error)) from error
