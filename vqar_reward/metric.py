"""VQAR for the `evaluate` library: `evaluate.load(vqar_reward.METRIC)`."""

from typing import Any

import datasets
import evaluate

_INPUTS = """
Args:
    predictions: The captions.
    images: A photo for each caption, as a path, PIL image, bytes or array.
    model: A scorer, or a name that `load_reward` takes. By default the packaged one.
Returns:
    vqar: The mean probability that a person accepts a caption.
    scores: The probability for each pair.
"""


class VQAR(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="How likely a person is to accept each caption for its photo, with no reference caption.",
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features(
                {"predictions": datasets.Value("string"), "images": datasets.Image(decode=False)}
            ),
        )

    def _compute(self, predictions: list[str], images: list[Any], model: Any = None) -> dict[str, Any]:
        from vqar_reward import Scorer, load_reward

        reward = model if isinstance(model, Scorer) else load_reward(model)
        scores = reward.score(images, predictions)
        return {"vqar": float(scores.mean()), "scores": scores.tolist()}
