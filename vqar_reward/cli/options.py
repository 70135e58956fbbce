"""The options and habits that commands share."""

import functools
import inspect
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from vqar_reward.errors import InputError
from vqar_reward.training.settings import Settings

if TYPE_CHECKING:
    from vqar_reward import Scorer, VQARReward

Ratings = Annotated[
    Path, Option(help="The votes of `rate`, a Flickr8k folder, or a table with a vote, yes and no counts, or a rating.")
]
Images = Annotated[Path | None, Option(help="The folder that a table's photo names are relative to. Default: its own.")]
Model = Annotated[str | None, Option(help="A reward's folder or Hub id, or cosine. Default: the packaged reward.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the model that --output holds.")]
CaptionedPhotos = Annotated[Path | None, Option(help="Photos with sound captions, for pretraining and hard negatives.")]
Exploits = Annotated[Path | None, Option(help="Captions from a captioner that gamed a reward, as hard negatives.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: the accelerator, if there is one.")]
Dtype = Annotated[str | None, Option(help="The backbone's: float32, bfloat16 or float16. Default: the fastest.")]
FeatureCache = Annotated[
    Path | None, Option(help="Keeps the backbone's outputs between runs. Default: in the Hugging Face cache.")
]


def spread(command: Callable[..., None], name: str, group: Any, flags: Mapping[str, Any]) -> Callable[..., None]:
    """Replace the command's parameter `name`, a dataclass `group`, by one option for each annotation in `flags`."""
    added = [
        inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, default=getattr(group, flag), annotation=annotation)
        for flag, annotation in flags.items()
    ]

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        command(**{name: group(**{flag: options.pop(flag) for flag in flags})}, **options)

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]
    wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return wrapper


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    flags = {
        setting.name: Annotated[setting.type, Option(help=setting.metadata["help"], rich_help_panel="Settings")]
        for setting in fields(Settings)
        if setting.metadata
    }
    return spread(command, "settings", Settings, flags)


def backbone_options(device: str | None, dtype: str | None, feature_cache: Path | None) -> dict[str, Any]:
    from huggingface_hub import cached_assets_path

    return {"device": device, "dtype": dtype, "feature_cache": feature_cache or cached_assets_path("vqar_reward")}


def load_reward(model: str | None, device: str | None, dtype: str | None, feature_cache: Path | None) -> "Scorer":
    from vqar_reward import load_reward

    return load_reward(model, **backbone_options(device, dtype, feature_cache))


def load_vqar(model: str | None, device: str | None, dtype: str | None, feature_cache: Path | None) -> "VQARReward":
    """For the commands that make a new reward from it."""
    from vqar_reward import VQARReward

    if not isinstance(reward := load_reward(model, device, dtype, feature_cache), VQARReward):
        raise InputError(f"{reward.name} has no weights to train or calibrate. Pass a VQAR reward as --model.")
    return reward


def claim_model_folder(folder: Path, overwrite: bool) -> None:
    """Fail before the work, not after it."""
    held = [name for name in ("config.json", "model.safetensors", "README.md") if (folder / name).exists()]
    if held and not overwrite:
        raise InputError(f"{folder} already holds {held[0]}. Choose another --output, or replace it with --overwrite.")
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise InputError(f"--output {folder} is a file, or lies inside one. Name a folder.")


def command_line() -> str:
    """For the model card, which shows the credit as a paragraph of its own."""
    words = pairwise(["vqar-reward", "vqar-reward", *sys.argv[1:]])
    return shlex.join(word for before, word in words if "--credit" not in (before, word))


def print_table(rows: Mapping[str, Mapping[str, Any]]) -> None:
    import pandas as pd

    table = pd.DataFrame.from_dict(rows, orient="index")
    print(table.to_string(float_format="{:.4f}".format, na_rep="not available"))
