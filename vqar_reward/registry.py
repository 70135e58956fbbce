"""The one loader behind every `--model` and `--reward_name_or_path`."""

import os
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as _IMAGE_TO_TEXT

from vqar_reward.errors import InputError, loading
from vqar_reward.files import newest_whole
from vqar_reward.reward.checkpoint import HUB_OPTIONS
from vqar_reward.reward.judged import JudgedReward, packaged_parts
from vqar_reward.reward.model import VQARReward
from vqar_reward.scorers.chat_client import is_endpoint
from vqar_reward.scorers.chat_judge import ChatJudge
from vqar_reward.scorers.endpoint import Endpoint
from vqar_reward.scorers.local_judge import LocalJudge
from vqar_reward.scorers.remote import Remote
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.scorers.screened import Screened

_BUILT_IN = "fast", "unpadded", "strict", "cosine"


def load_reward(
    name: str | os.PathLike | None = None,
    *,
    request_options: Mapping[str, Any] | None = None,
    load_in_4bit: bool = False,
    **options: Any,
) -> Scorer:
    """The scorer of that name, ready to score.

    Args:
        name: "fast", which is the default; "unpadded", the same with `unpadded=True`; "strict"; "cosine", the
            calibrated baseline; a reward's folder or Hub id; or the URL of `vqar-reward serve`. Or a judge: the folder,
            Hub id or URL of any chat model that sees photos. A folder wins over a name.
        request_options: For a judge's URL: fields to add to each request, such as `reasoning_effort`. None as a
            value leaves a field out. By default they are the JSON object in $VQAR_REQUEST_OPTIONS.
        load_in_4bit: For a judge in this process: keep its language model in 4 bits.
        options: As for `VQARReward.from_pretrained`, such as `device`, `dtype` and `feature_cache`.
    """
    stored = _stored_config(name, options)
    address = stored.get("judge") or str(name)
    is_remote_judge = _is_url(address) and is_endpoint(address)
    is_local_judge = not is_remote_judge and (stored.get("judge") or stored.get("model_type") in _IMAGE_TO_TEXT)
    if request_options is not None and not is_remote_judge:
        raise InputError("request_options are for a chat model's URL, such as one that ends in /v1. Leave them out.")
    if load_in_4bit and not is_local_judge:
        raise InputError("Only a judge in this process can be loaded in 4 bits. Leave that out.")

    if is_remote_judge:
        return _with_grade(Endpoint(address, options.get("feature_cache"), request_options), name, stored, options)
    if is_local_judge:
        revision = stored.get("judge_revision", options.get("revision"))
        judge = LocalJudge(address, revision, load_in_4bit=load_in_4bit, **_of_every_model(options))
        return _with_grade(judge, name, stored, options)
    if _is_url(address):
        return Remote(address, baseline=cache(partial(load_reward, "cosine", **options)))
    if name == "cosine" and not Path(name).is_dir():
        return VQARReward.from_pretrained(**options).baseline()
    if name == "unpadded" and not Path(name).is_dir():
        name = "fast"
        options = options | {"unpadded": True}
    return VQARReward.from_pretrained(name, **options).preload()


def screened(reward: Scorer, threshold: float, form: bool) -> Scorer:
    """`reward`, asked only about the pairs to which the fast reward gives `threshold` or more."""
    fast = VQARReward.from_pretrained(device=getattr(reward, "device", None))
    if isinstance(reward, VQARReward):
        fast.share_backbone(reward)
    return Screened(fast if form else fast.without_form(), threshold, reward)


def _with_grade(judge: ChatJudge, name: Any, stored: Mapping[str, Any], options: Mapping[str, Any]) -> JudgedReward:
    """The packaged grade; or if `name` is a judge that `calibrate` saved, that one's grade and calibration."""
    if not stored.get("judge"):
        address = str(Path(name).resolve() if Path(name).is_dir() else name)
        return JudgedReward(judge, address, packaged_parts(**_of_every_model(options)))
    if isinstance(judge, Endpoint) and judge.name != stored["provenance"]["judge"]:
        raise InputError(
            f"{name} was calibrated for {stored['provenance']['judge']}, and {stored['judge']} now serves "
            f"{judge.name}. Serve that model again, or calibrate this one."
        )
    return JudgedReward(judge, stored["judge"], VQARReward.from_pretrained(name, judge=None, **options))


def _stored_config(name: str | os.PathLike | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the folder or the Hub repository says that it holds. A packaged reward or a URL gives nothing."""
    if name is None or _is_url(str(name)) or (name in _BUILT_IN and not Path(name).is_dir()):
        return {}
    is_folder = Path(name).is_dir()
    hub = {key: options[key] for key in (*HUB_OPTIONS, "revision", "subfolder") if options.get(key)}
    with loading("reward", str(name)):
        if is_folder:
            stored, _ = PreTrainedConfig.get_config_dict(newest_whole(Path(name, hub.get("subfolder", ""))))
        else:
            stored, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if not is_folder and _is_url(stored.get("judge") or ""):
        raise InputError(
            f"{name} would send your photos and your key to {stored['judge']}. If you trust that server, download the "
            "reward and pass its folder."
        )
    return stored


def _of_every_model(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that name one repository's files, such as `revision`."""
    return {key: options[key] for key in ("device", "dtype", "feature_cache", *HUB_OPTIONS) if key in options}


def _is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))
