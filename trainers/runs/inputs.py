"""A recipe's captioner and photos, checked before training starts."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import trl
from accelerate import PartialState
from peft import PeftConfig, PeftModel, get_peft_model
from tqdm.auto import tqdm
from transformers import AutoConfig
from transformers.utils import find_adapter_config_file

from vqar_reward.captioning.loading import DEFAULT_CAPTIONER, in_four_bits, load_captioner, load_processor
from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example, PhotoSet, load_photo_set
from vqar_reward.data.splits import photo_position
from vqar_reward.errors import InputError, loading
from vqar_reward.files import read_json
from vqar_trainers.captioners import family_of
from vqar_trainers.runs.arguments import DataArguments, ModelArguments
from vqar_trainers.runs.resuming import recorded_start

logger = logging.getLogger(__name__)


def captioner_name(args: ModelArguments, checkpoint: str | None) -> str:
    """The one that the user named, or else the one that a resumed run began with, or else the default."""
    if args.model_name_or_path is not None:
        return args.model_name_or_path
    if checkpoint is None:
        return DEFAULT_CAPTIONER
    if base := read_json(Path(checkpoint, "adapter_config.json")).get("base_model_name_or_path"):
        return base
    if start := recorded_start(Path(checkpoint)):
        return start
    raise InputError(f"{checkpoint} does not record which model its run began with. Pass --model_name_or_path.")


def load_policy(name: str, args: ModelArguments, bf16: bool) -> tuple[Any, Any]:
    """A stock model that can be tuned, or an earlier run's adapter on its base; and its processor."""
    with loading("captioner", name):
        is_adapter = bool(find_adapter_config_file(name, revision=args.model_revision))
    # Weights that train need float32. Autocast would convert frozen ones again for every token.
    dtype = args.dtype or ("bfloat16" if (args.use_peft or is_adapter) and bf16 else "float32")
    if dtype not in ("auto", "bfloat16", "float16", "float32"):
        raise InputError(f"--dtype must be auto, bfloat16, float16 or float32, got '{dtype}'.")
    if args.load_in_8bit:
        raise InputError("8-bit captioners are not supported. Use --load_in_4bit, or --dtype bfloat16.")
    if args.load_in_4bit and not (args.use_peft or is_adapter):
        raise InputError("4-bit weights cannot learn. Add --use_peft, which trains an adapter on them.")
    if not is_adapter:
        return _stock(name, args.model_revision, dtype, args)
    with loading("adapter", name):
        config = PeftConfig.from_pretrained(name, revision=args.model_revision)
        base, _ = _stock(config.base_model_name_or_path, config.revision, dtype, args)
        model = PeftModel.from_pretrained(base, name, is_trainable=True, revision=args.model_revision)
        return model, load_processor(model, name, args.model_revision)


def _stock(name: str, revision: str | None, dtype: str, args: ModelArguments) -> tuple[Any, Any]:
    with loading("captioner", name):
        family = family_of(AutoConfig.from_pretrained(name, revision=revision).model_type)
    options = {"attn_implementation": args.attn_implementation}
    if args.load_in_4bit:
        options |= in_four_bits(dtype, PartialState().device, kept=[*family.vision_parts, *family.head_parts])
    return load_captioner(name, revision, dtype, **options)


def lora_config(model: Any, args: ModelArguments) -> Any:
    """None without `--use_peft`, or if `model` has its adapter. By default that goes on the decoder's attention."""
    config = None if isinstance(model, PeftModel) else trl.get_peft_config(args)
    if config is not None:
        config.target_modules = config.target_modules or family_of(model.config.model_type).lora_targets
    return config


def with_lora(model: Any, args: ModelArguments) -> Any:
    config = lora_config(model, args)
    if config is None:
        return model
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"{error} Leave out --lora_target_modules to adapt the decoder's attention.") from error


def load_photos(args: DataArguments, decode: bool = True) -> tuple[PhotoSet, list[Example]]:
    """The photos to train on, and the unseen ones. Without `decode`, only the former's headers are checked."""
    source = args.dataset_name
    if source is None:
        raise InputError("Pass --dataset_name: a folder of photos, Flickr8k folder, COCO JSON file or Hub dataset.")
    photos = load_photo_set(args.source(source))
    readable = _readable(photos, args.skip_unreadable, decode)
    has_tuning_split = Flickr8k.is_at(Path(source)) and args.dataset_train_split != "tune"
    tuning = list(Flickr8k(Path(source)).split("tune"))[: args.eval_photos] if has_tuning_split else []
    if tuning:
        unseen = _Subset(load_photo_set(source, "tune"), range(len(tuning)))
    else:
        # About a quarter at most is kept out, and at least one photo is left to train on.
        count = min(args.eval_photos, max(1, len(readable) // 4), len(readable) - 1)
        by_name = sorted(readable, key=lambda index: photo_position(photos[index].photo.name))
        readable = sorted(by_name[count:])
        unseen = _Subset(photos, by_name[:count])
    readable_unseen = _readable(unseen, args.skip_unreadable, decode=True) if len(unseen) else []
    probes = [unseen[index] for index in readable_unseen]
    return _Subset(photos, _without_copies(photos, readable, probes)), probes


def _without_copies(photos: PhotoSet, indices: list[int], unseen: list[Example]) -> list[int]:
    """An unseen photo may be there again under another name. Only a file of the same size is read to find out."""
    sizes = {example.photo.size for example in unseen}
    keys = {example.photo.key for example in unseen}
    kept = []
    for index in indices:
        photo = photos[index].photo
        is_copy = photo.size in sizes and photo.key in keys
        if not is_copy:
            kept.append(index)
    if not kept:
        raise InputError("Every photo is a copy of one that is kept out of training. Add others.")
    if copies := len(indices) - len(kept):
        logger.warning("Left out %d copies of the photos that are kept out of training.", copies)
    return kept


def _readable(photos: PhotoSet, skip: bool, decode: bool) -> list[int]:
    readable = []
    errors = []
    check = Photo.open if decode else Photo.check
    for index, example in enumerate(tqdm(photos, desc="Checking photos", delay=2)):
        try:
            check(example.photo)
            readable.append(index)
        except InputError as error:
            errors.append(error)
    summary = f"{len(errors):,} of {len(photos):,} photos cannot be read"
    if not readable:
        raise InputError(f"{errors[0]} {summary}; for a COCO file or a table, --images names their folder.")
    if errors and not skip:
        raise InputError(f"{errors[0]} {summary}; --skip_unreadable trains without them.")
    if errors:
        logger.warning("%s and are left out. The first: %s", summary, errors[0])
    return readable


class _Subset:
    def __init__(self, photos: PhotoSet, indices: Sequence[int]) -> None:
        self._photos = photos
        self._indices = np.array(indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Example:
        return self._photos[int(self._indices[index])]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))
