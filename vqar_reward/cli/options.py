"""The options and habits that commands share."""

import functools
import inspect
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from vqar_reward.errors import InputError
from vqar_reward.files import OutputRecord, holds, newest_whole, read_json, reserve
from vqar_reward.fitting.settings import Settings

if TYPE_CHECKING:
    from vqar_reward import Scorer, VQARReward
    from vqar_reward.data.labelled_claims import LabelledCaption
    from vqar_reward.data.sources import Source

_RATINGS = "The votes of `rate`, a Flickr8k folder, or a table with a vote, yes and no counts, or a rating."
Ratings = Annotated[Path, Option(help=_RATINGS)]
OptionalRatings = Annotated[Path | None, Option(help=_RATINGS)]
Claims = Annotated[list[Path] | None, Option(help="A .jsonl file of captions with labelled claims. Repeatable.")]
ClaimImages = Annotated[Path | None, Option(help="The folder of the photos that --claims names. Default: --images.")]
Images = Annotated[Path | None, Option(help="The folder that a table's photo names are relative to. Default: its own.")]
Model = Annotated[
    str | None,
    Option(help="fast, unpadded, strict, cosine, or a reward's or a judge's folder, Hub id or URL."),
]
Form = Annotated[bool, Option(help="With --no-form, content alone is scored, and malformed text is forgiven.")]
ByClaims = Annotated[
    bool, Option("--by-claims", help="Use the grade in place of the score. The default model is then strict.")
]
MaxFailed = Annotated[
    float, Option(min=0, max=1, help="The share of the input that may fail, such as 0.01. With more, the status is 3.")
]
Instances = Annotated[Path | None, Option(help="COCO's instances file, to add CHAIR and object recall.")]
References = Annotated[Path | None, Option(help="People's captions, such as COCO's captions file, to add CIDEr.")]
Host = Annotated[str, Option(help="Anything but loopback needs --token.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the model that --output holds.")]
CaptionedPhotos = Annotated[Path | None, Option(help="Photos with sound captions, for pretraining and hard negatives.")]
Exploits = Annotated[Path | None, Option(help="Captions from a captioner that gamed a reward, as hard negatives.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: the accelerator, if there is one.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16, float16, or for a judge 4bit. Default: the fastest.")]
FeatureCache = Annotated[
    Path | None, Option(help="Keeps the backbone's outputs between runs. Default: in the Hugging Face cache.")
]


@dataclass
class Columns:
    """How to read a file."""

    images: Images = None
    annotations: Annotated[Path | None, Option(help="A COCO file that gives the photo for each id.")] = None
    image_column: Annotated[str | None, Option(help="Default: image, file_name or the like.")] = None
    caption_column: Annotated[str | None, Option(help="Default: caption or the like. Nested: a.0.b")] = None
    rows: Annotated[str | None, Option(help="Where a JSON file has its list of rows, such as result.items.")] = None
    sheet: Annotated[str | None, Option(help="The sheet to read, of an Excel file that has several.")] = None
    where: Annotated[
        list[str] | None, Option(help="Read only the rows with COLUMN=VALUE or COLUMN!=VALUE. Repeatable.")
    ] = None
    header: Annotated[str | None, Option(help="For a table with none: its columns, such as caption,image.")] = None
    encoding: Annotated[str | None, Option(help="Of text that is not UTF-8, such as cp1252 or utf-16.")] = None
    quoting: Annotated[bool, Option(help="Without it, a table's double quotes are plain text.")] = True

    def source(self, name: str | Path, **more: Any) -> "Source":
        from vqar_reward.data.sources import Source

        return Source(name, **{column.name: getattr(self, column.name) for column in fields(Columns)}, **more)


@dataclass
class Grades(Columns):
    """How to read ratings."""

    rating_column: Annotated[str | None, Option(help="The column of votes or grades. Default: vote or rating.")] = None
    rating_scale: Annotated[
        tuple[float, float] | None, Option(help="The worst grade and the best, such as 1 5. Default: 0 1.")
    ] = None
    rater_column: Annotated[str | None, Option(help="The column that says who rated. Default: rater.")] = None
    yes_word: Annotated[list[str] | None, Option(help="A vote that means yes, such as OK. Repeatable.")] = None
    no_word: Annotated[list[str] | None, Option(help="A vote that means no, such as BAD. Repeatable.")] = None
    skip_word: Annotated[list[str] | None, Option(help="A vote that means neither. Repeatable.")] = None

    def source(self, name: str | Path, **more: Any) -> "Source":
        more |= {"rating_column": self.rating_column, "rating_scale": self.rating_scale}
        more |= {"yes_words": self.yes_word, "no_words": self.no_word, "skip_words": self.skip_word}
        return super().source(name, rater_column=self.rater_column, **more)


def expand_group(
    command: Callable[..., None], name: str, group: Any, flags: Mapping[str, Any] | None = None
) -> Callable:
    """Replace the command's parameter `name`, a dataclass `group`, by an option for each of its fields or `flags`."""
    flags = flags or {option.name: option.type for option in fields(group)}
    added = [
        inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, default=getattr(group, flag), annotation=annotation)
        for flag, annotation in flags.items()
    ]

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        group_options = {flag: options.pop(flag) for flag in flags}
        options[name] = group(**group_options)
        command(**options)

    kept = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]
    wrapper.__signature__ = inspect.Signature(kept + added)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in kept + added}
    return wrapper


def with_grades(command: Callable[..., None]) -> Callable[..., None]:
    return expand_group(command, "grades", Grades)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    flags = {
        setting.name: Annotated[setting.type, Option(help=setting.metadata["help"], rich_help_panel="Settings")]
        for setting in fields(Settings)
        if setting.metadata
    }
    return expand_group(command, "settings", Settings, flags)


def backbone_options(device: str | None, dtype: str | None, feature_cache: Path | None) -> dict[str, Any]:
    from huggingface_hub import cached_assets_path

    return {"device": device, **precision(dtype), "feature_cache": feature_cache or cached_assets_path("vqar_reward")}


def precision(dtype: str | None) -> dict[str, Any]:
    """`--dtype` as options for `load_reward`."""
    return {"load_in_4bit": True} if dtype == "4bit" else {"dtype": dtype}


def captioner_dtype(dtype: str | None) -> str | None:
    """Only a judge is kept in 4 bits."""
    return None if dtype == "4bit" else dtype


def load_reward(model: str | None, device: str | None, dtype: str | None, feature_cache: Path | None) -> "Scorer":
    from vqar_reward import load_reward

    return load_reward(model, **backbone_options(device, dtype, feature_cache))


def load_vqar(model: str | None, device: str | None, dtype: str | None, feature_cache: Path | None) -> "VQARReward":
    return as_trainable(load_reward(model, device, dtype, feature_cache))


def as_trainable(reward: "Scorer") -> "VQARReward":
    """For the commands that make a new reward from it."""
    from vqar_reward import VQARReward

    if not isinstance(reward, VQARReward):
        raise InputError(f"{reward.name} has no weights that can learn this. Pass a VQAR reward as --model.")
    if reward.backbone.skips_padding:
        raise InputError("A saved reward reads padded text, so it must learn from that. Pass --model fast.")
    return reward


def read_claims(files: list[Path] | None, images: Path | None, *splits: str) -> list["LabelledCaption"]:
    from vqar_reward.data.labelled_claims import load_claims

    return [caption for file in files or () for caption in load_claims(file, images, splits)]


def reserve_model_folder(folder: Path, overwrite: bool, *inputs: str | Path | None) -> None:
    """Fail before the work, not after it."""
    newest = newest_whole(folder)
    is_reward = read_json(newest / "config.json").get("model_type") == "vqar"
    record = OutputRecord(newest / "config.json")
    files = [folder / name for name in ("config.json", "model.safetensors", "README.md")]
    inputs += tuple(Path(name, "config.json") for name in inputs if name)  # A model is named by its folder.

    def is_ours(path: Path) -> bool:
        if record.path.exists():
            return record.owns(newest / path.name)
        # A reward from the Hub or from an earlier release has no record, and --overwrite is the user's word for it.
        return is_reward and (path.suffix != ".md" or holds(path, "library_name: vqar-reward"))

    reserve(files, inputs, is_ours)
    if is_reward and not overwrite:
        raise InputError(f"{folder} already holds a reward. Choose another --output, or replace it with --overwrite.")


def command_line() -> str:
    """For the model card, which shows the credit as a paragraph of its own."""
    words = ["vqar-reward"]
    for previous, word in pairwise(["vqar-reward", *sys.argv[1:]]):
        if "--credit" not in (previous, word.partition("=")[0]):  # That leaves out the flag and its value.
            words.append(word)
    return shlex.join(words)


def print_table(rows: Mapping[str, Mapping[str, Any]]) -> None:
    import pandas as pd

    table = pd.DataFrame.from_dict(rows, orient="index")
    print(table.to_string(float_format=lambda value: f"{value:.4f}", na_rep="not available"))
