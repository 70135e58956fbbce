"""The gate: which captions are published, and which go to people."""

from typing import NamedTuple

from vqar_reward.data import routes
from vqar_reward.data.splits import position

REJECT_BELOW = 0.2  # Under one rater in five would accept such a caption, so asking them is seldom worth their time.
SPOT_CHECK_SHARE = 0.05


class Decision(NamedTuple):
    route: str
    review_reason: str | None = None


class Gate(NamedTuple):
    """With `confidence`, at most `max_bad_share` of the captions that score `threshold` or more are bad."""

    threshold: float
    max_bad_share: float
    confidence: float
    photos: int  # that it was set on

    @property
    def promise(self) -> str:
        return (
            f"With {100 * self.confidence:g}% confidence, at most {100 * self.max_bad_share:g}% of the captions that "
            f"score {self.threshold:.3f} or more are bad."
        )

    def decide(
        self, score: float, pair: str, reject_below: float = REJECT_BELOW, spot_check_share: float = SPOT_CHECK_SHARE
    ) -> Decision:
        """`pair` names the photo and the caption. It seeds the draw, so a second run spot-checks the same ones."""
        if score >= self.threshold:
            is_drawn = position(f"spot check {pair}") < spot_check_share
            return Decision(routes.REVIEW, routes.SPOT_CHECK) if is_drawn else Decision(routes.PUBLISH)
        return Decision(routes.REVIEW, routes.DOUBTFUL) if score >= reject_below else Decision(routes.REJECT)
