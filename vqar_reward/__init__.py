"""How likely is a person to accept this caption for this photo?"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqar_reward.apps.audit.auditing import audit_captions as audit_captions
    from vqar_reward.apps.benchmarking.compare_scorers import benchmark as benchmark
    from vqar_reward.apps.rating.aggregate import aggregate as aggregate
    from vqar_reward.claims.splitting import Claim as Claim
    from vqar_reward.claims.verdicts import Verdict as Verdict
    from vqar_reward.data.grade_labels import load_grades as load_grades
    from vqar_reward.data.images import Photo as Photo
    from vqar_reward.data.labelled_claims import load_claims as load_claims
    from vqar_reward.data.ratings import load_ratings as load_ratings
    from vqar_reward.errors import InputError as InputError
    from vqar_reward.evaluation.evaluate import evaluate as evaluate
    from vqar_reward.evaluation.gate_check import check_gate as check_gate
    from vqar_reward.fitting.calibration import calibrate as calibrate
    from vqar_reward.fitting.corpus import load_corpus as load_corpus
    from vqar_reward.fitting.search import ablate as ablate
    from vqar_reward.fitting.settings import Settings as Settings
    from vqar_reward.fitting.stages import build as build
    from vqar_reward.fitting.train import train as train
    from vqar_reward.fitting.train import train_grade as train_grade
    from vqar_reward.fitting.train import train_verifier as train_verifier
    from vqar_reward.registry import load_reward as load_reward
    from vqar_reward.reward.model import VQARReward as VQARReward
    from vqar_reward.scorers.claim_verifier import ClaimVerifier as ClaimVerifier
    from vqar_reward.scorers.scorer import Scorer as Scorer

# Importing transformers takes seconds, and `vqar-reward --help` must not wait for it.
_MODULES = {
    "Claim": "claims.splitting",
    "ClaimVerifier": "scorers.claim_verifier",
    "InputError": "errors",
    "Photo": "data.images",
    "Settings": "fitting.settings",
    "Scorer": "scorers.scorer",
    "VQARReward": "reward.model",
    "Verdict": "claims.verdicts",
    "ablate": "fitting.search",
    "aggregate": "apps.rating.aggregate",
    "audit_captions": "apps.audit.auditing",
    "benchmark": "apps.benchmarking.compare_scorers",
    "build": "fitting.stages",
    "calibrate": "fitting.calibration",
    "check_gate": "evaluation.gate_check",
    "evaluate": "evaluation.evaluate",
    "load_claims": "data.labelled_claims",
    "load_corpus": "fitting.corpus",
    "load_grades": "data.grade_labels",
    "load_ratings": "data.ratings",
    "load_reward": "registry",
    "train": "fitting.train",
    "train_grade": "fitting.train",
    "train_verifier": "fitting.train",
}
METRIC = str(Path(__file__).with_name("metric.py"))  # for `evaluate.load`
__all__ = ["METRIC", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
