"""How likely is a person to accept this caption for this photo?"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqar_reward.audit.run import audit_captions as audit_captions
    from vqar_reward.benchmarking.run import benchmark as benchmark
    from vqar_reward.data.claims import load_claims as load_claims
    from vqar_reward.data.grade_labels import load_grades as load_grades
    from vqar_reward.data.ratings import load_ratings as load_ratings
    from vqar_reward.errors import InputError as InputError
    from vqar_reward.evaluation.evaluate import evaluate as evaluate
    from vqar_reward.rating.aggregate import aggregate as aggregate
    from vqar_reward.scorers.base import Scorer as Scorer
    from vqar_reward.scorers.claims import ClaimVerifier as ClaimVerifier
    from vqar_reward.scorers.loading import load_reward as load_reward
    from vqar_reward.scorers.vqar.reward import VQARReward as VQARReward
    from vqar_reward.training.calibration import calibrate as calibrate
    from vqar_reward.training.corpus import load_corpus as load_corpus
    from vqar_reward.training.search import ablate as ablate
    from vqar_reward.training.settings import Settings as Settings
    from vqar_reward.training.stages import build as build
    from vqar_reward.training.train import train as train
    from vqar_reward.training.train import train_grade as train_grade
    from vqar_reward.training.train import train_verifier as train_verifier

# Importing transformers takes seconds, and `vqar-reward --help` must not wait for it.
_MODULES = {
    "ClaimVerifier": "scorers.claims",
    "InputError": "errors",
    "Settings": "training.settings",
    "Scorer": "scorers.base",
    "VQARReward": "scorers.vqar.reward",
    "ablate": "training.search",
    "aggregate": "rating.aggregate",
    "audit_captions": "audit.run",
    "benchmark": "benchmarking.run",
    "build": "training.stages",
    "calibrate": "training.calibration",
    "evaluate": "evaluation.evaluate",
    "load_claims": "data.claims",
    "load_corpus": "training.corpus",
    "load_grades": "data.grade_labels",
    "load_ratings": "data.ratings",
    "load_reward": "scorers.loading",
    "train": "training.train",
    "train_grade": "training.train",
    "train_verifier": "training.train",
}
METRIC = str(Path(__file__).with_name("metric.py"))  # for `evaluate.load`
__all__ = ["METRIC", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
