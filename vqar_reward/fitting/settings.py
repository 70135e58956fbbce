"""The choices that training offers. This module imports nothing heavy, since `--help` reads it."""

from dataclasses import dataclass, field, fields
from typing import Any

from vqar_reward.errors import InputError

# What each variant changes. `terms` lists those that start from the backbone's alignment.
VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "bilinear": {"attention": False, "pretraining": False, "mse_weight": 0.0},
    "attn": {"pretraining": False, "mse_weight": 0.0},
    "randinit": {"pretraining": False, "terms": []},
    "pretrained-only": {"epochs": 0, "terms": ["photo_caption"]},
    "no-attention": {"attention": False},
    "no-bilinear": {"bilinear": False},
    "no-pretraining": {"pretraining": False},
    "no-mse": {"mse_weight": 0.0},
    "no-ranking": {"ranking_weight": 0.0},
    "no-negatives": {"negatives": 0},
}


def _setting(default: Any, text: str, least: float | None = 0, below: float = float("inf")) -> Any:
    return field(default=default, metadata={"help": text, "range": (least, below)})


@dataclass(frozen=True)
class Settings:
    members: int = _setting(5, "Heads in the ensemble.", least=1)
    hidden_size: int = _setting(128, "The width of each head's hidden layer.", least=1)
    object_labels: int = _setting(16, "Object labels for each photo.")
    contrastive_temperature: float = _setting(0.2, "The temperature of contrastive pretraining.", least=1e-3)
    pretraining_photos: int = _setting(1000, "The most captioned photos to pretrain on.", least=2)
    form_steps: int = _setting(4000, "Training steps for the form critic.")
    negatives: int = _setting(3000, "The most synthetic hard negatives to make.")
    negatives_weight: float = _setting(0.05, "The weight of the hard negatives' ranking loss.")
    ranking_weight: float = _setting(1.0, "The weight of ordering each photo's captions as people rated or chose.")
    mse_weight: float = _setting(1.0, "The weight of the squared error beside the cross-entropy.")
    label_smoothing: float = _setting(0.001, "How far targets move toward one half.", below=1)
    dropout: float = _setting(0.2, "Dropout in the fusion and prediction layers.", below=1)
    learning_rate: float = _setting(1e-4, "For the learned corrections.")
    epochs: int = _setting(4, "The most passes over the ratings.")
    patience: int = _setting(3, "Stop after this many passes without a better dev rho.", least=1)
    seed: int = _setting(0, "Seeds the weights, the order of the data and the negatives.")
    eighths: bool = _setting(False, "Round the training ratings to eighths, as the paper does.")
    verifier: str | None = _setting(None, "Make a strict reward, with this chat model as its verifier.", least=None)
    verifier_photos: int = _setting(200, "The most photos that teach the verifier's probes.", least=4)
    freeze_heads: bool = _setting(False, "Leave the heads as they are, and train only the form critic or the verifier.")
    attention: bool = True
    bilinear: bool = True
    pretraining: bool = True
    terms: list[str] | None = None  # all of them

    def __post_init__(self) -> None:
        for setting in fields(self):
            least, below = setting.metadata.get("range", (None, None))
            value = getattr(self, setting.name)
            if least is not None and not least <= value < below:
                upper_limit = f" and below {below}" if below < float("inf") else ""
                raise InputError(f"{setting.name} must be at least {least}{upper_limit}, got {value}.")

    def variant(self, name: str) -> "Settings":
        """These settings with the changes of one of the paper's variants or ablations."""
        if name not in VARIANTS:
            raise InputError(f"There is no variant '{name}'. Choose from {', '.join(VARIANTS)}.")
        return Settings(**vars(self) | VARIANTS[name])
