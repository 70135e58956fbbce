"""A reward's folder, on the disk or on the Hub: `config.json`, `model.safetensors` and a model card."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from vqar_reward.errors import InputError, loading
from vqar_reward.files import newest_whole, read_json, whole_model
from vqar_reward.frozen.backbone import Backbone
from vqar_reward.frozen.frozen_model import Frozen
from vqar_reward.frozen.verifier import Verifier
from vqar_reward.hub import local_folder
from vqar_reward.reward.config import VQARConfig
from vqar_reward.reward.frozen_models import FrozenModels
from vqar_reward.reward.migration import migrate
from vqar_reward.reward.reward_card import model_card

PACKAGED = Path(__file__).parents[1] / "pretrained"
# The packaged strict reward is the fast one and a few more tensors. Its folder holds only those.
PACKAGED_STRICT = Path(__file__).parents[1] / "pretrained" / "strict"
JUDGED_GRADE = PACKAGED / "judged" / "grade.safetensors"  # the fast reward's grade, fitted on verdicts
HUB_OPTIONS = "cache_dir", "local_files_only", "token"

_WEIGHTS = "model.safetensors"
_ADDED_WEIGHTS = "added.safetensors"


class Checkpoint(NamedTuple):
    config: VQARConfig
    weights: dict[str, Tensor]
    copies: dict[str, Path]  # the folders of the frozen models that it was saved with, by role
    unused_options: dict[str, Any]


def resolve(name: str | os.PathLike | None) -> str:
    """A folder wins over a packaged reward's name."""
    name = str(PACKAGED if name is None else name)
    if Path(name).is_dir():
        return name
    packaged = {"fast": PACKAGED, "strict": PACKAGED_STRICT}
    return str(packaged.get(name, name))


def read(name: str, **options: Any) -> Checkpoint:
    """`options` are those of any `from_pretrained`, and may override fields of the config."""
    subfolder = options.pop("subfolder", None) or ""
    newest = newest_whole(Path(name, subfolder))
    if newest != Path(name, subfolder):  # A save was cut short.
        subfolder = newest.relative_to(name).as_posix()
    hub = {key: options.pop(key) for key in (*HUB_OPTIONS, "revision", "force_download") if key in options}

    with loading("reward", name):
        stored, _ = VQARConfig.get_config_dict(name, subfolder=subfolder, **hub)
        if stored.get("model_type") != VQARConfig.model_type:
            raise InputError(f"{name} holds no VQAR reward. Pass a folder that `vqar-reward train` wrote.")
        config = options.pop("config", None)
        if config is None:
            config, options = VQARConfig.from_dict(dict(stored), return_unused_kwargs=True, **options)
        if Path(name, _ADDED_WEIGHTS).is_file():
            weights = load_file(Path(name).parent / _WEIGHTS) | load_file(Path(name, _ADDED_WEIGHTS))
        else:
            weights = load_file(cached_file(name, _WEIGHTS, subfolder=subfolder, **hub))
        weights = migrate(stored, config, weights)

    copies = {}
    if config.includes_backbone:
        roles = [Backbone.role, Verifier.role] if config.verifier else [Backbone.role]
        for role in roles:
            with loading(role, name):
                copies[role] = local_folder(name, Path(subfolder, role), **hub)
    return Checkpoint(config, weights, copies, options)


def holds_frozen_models(folder: Path) -> bool:
    return bool(read_json(newest_whole(folder) / "config.json").get("includes_backbone"))


def write(
    folder: Path,
    config: VQARConfig,
    save_weights: Callable[[Path], None],
    models: Sequence[Frozen],
    frozen: FrozenModels,
) -> None:
    """Whole or not at all, with a copy of each of `models`."""
    if folder.is_file():  # transformers would only log this.
        raise InputError(f"{folder} is a file. Name a folder.")
    previous = newest_whole(folder)
    with whole_model(folder, "config.json") as draft:
        for model in models:
            model.copy_to(draft / model.role)
        config.includes_backbone = bool(models)
        save_weights(draft)
        (draft / "README.md").write_text(model_card(config), encoding="utf-8")
    if previous != folder:  # The copies that an unfinished save left have now moved into place.
        moved_roles = [role for role, copy in frozen.copies.items() if copy.parent == previous]
        for role in moved_roles:
            frozen.copies[role] = folder / role
            frozen.loaded.pop(role, None)


def save_as_addition(strict: PreTrainedModel, folder: Path) -> None:
    """Write a strict reward inside the folder of the fast one that it was made from, without their shared tensors."""
    shared = load_file(folder.parent / _WEIGHTS)
    weights = {name: tensor.cpu() for name, tensor in strict.state_dict().items()}
    added = {name: tensor for name, tensor in weights.items() if name not in shared or not tensor.equal(shared[name])}
    if any(name.startswith("heads.") for name in added):
        raise InputError(f"This reward's heads are not those of {folder.parent}. Train it with --freeze-heads.")
    strict.save_pretrained(folder)
    save_file(added, folder / _ADDED_WEIGHTS)
    (folder / _WEIGHTS).unlink()
