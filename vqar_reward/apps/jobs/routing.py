"""The cells that `vqar-reward route` adds to a scored row."""

from pathlib import Path
from typing import NamedTuple

from vqar_reward.apps.jobs.scoring import Scored
from vqar_reward.data import routes
from vqar_reward.data.tables import Row
from vqar_reward.scorers.gate import Decision, Gate

COLUMNS = "score", "route", "review_reason", "review_photo"


class Router(NamedTuple):
    gate: Gate
    reject_below: float
    spot_check_share: float

    def decide(self, row: Scored) -> Decision:
        if row.score is None:  # It failed.
            return Decision(routes.REJECT)
        return self.gate.decide(row.score, str(row.result.digest), self.reject_below, self.spot_check_share)

    def cells(self, row: Scored) -> Row:
        """A row's own path may start at the input's folder, which `rate` is not told. So it gets the whole one."""
        decision = self.decide(row)
        photo = row.record.image
        is_shown = decision.route == routes.REVIEW and isinstance(photo, Path)
        return decision._asdict() | {"review_photo": str(photo.absolute()) if is_shown else None}
