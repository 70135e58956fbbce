"""Bring what an earlier release stored up to date, at load. Nothing else knows of older formats.

Version 2 added the verifier, with one probe. Version 3 added its other probes, and put every number that shapes a
score in the config, whose defaults are what the earlier versions scored with. Version 4 added the grade, the gate,
judges and languages.
"""

from typing import Any

from torch import Tensor

from vqar_reward.reward.config import VQARConfig
from vqar_reward.reward.probes import ClaimProbes
from vqar_reward.text.language import ENGLISH

_ENGLISH_VERIFIER = "HuggingFaceTB/SmolVLM-500M-Instruct"  # Of any other, nothing has been measured.

# Up to version 3, the probes and the bonus were one part. The first prefix that fits a name counts.
_RENAMED = {
    "truth.weight": "truth_bonus.weight",
    "truth.centre": "truth_bonus.centre",
    "truth.sharpness": "truth_bonus.sharpness",
    "truth.probe.": "probes.claim.",
    "truth.state_": "probes.word_",
    "truth.": "probes.",
}


def migrate(stored: dict[str, Any], config: VQARConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Update `config`, which was made from the `stored` dictionary, and return the weights under today's names."""
    weights = {_todays_name(name): tensor for name, tensor in weights.items()}
    config.__dict__.pop("reads_words", None)
    has_one_probe = stored.get("format_version", 1) < 3 or stored.get("reads_words") is False
    if config.verifier and has_one_probe:  # Blank probes change no score.
        blank = {f"probes.{name}": tensor for name, tensor in ClaimProbes(config).state_dict().items()}
        weights = {name: tensor for name, tensor in blank.items() if not name.startswith("probes.claim.")} | weights
    if config.verifier == _ENGLISH_VERIFIER and config.verifier_languages is None:
        config.verifier_languages = [ENGLISH]

    # A negative slope could be fitted to the baseline. The ratings to fit a positive one on are not stored.
    if config.cosine_calibration[0] <= 0:
        config.cosine_calibration = [1.0, 0.0]
        config.cosine_thresholds = {}
        config.provenance.get("test", {}).pop("cosine", None)
    return weights


def _todays_name(name: str) -> str:
    for old, new in _RENAMED.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
