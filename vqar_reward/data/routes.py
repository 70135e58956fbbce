"""Where the gate sends a row, and why a row was rated. The reason stays with its votes, from file to file."""

from vqar_reward.data.cells import as_text, cell_at
from vqar_reward.data.tables import Row, find_column
from vqar_reward.errors import InputError

PUBLISH = "publish"
REVIEW = "review"
REJECT = "reject"

# Only rows with no reason are a random sample of the captions. A reward's opinion chose all the others.
NO_REASON = ""
SPOT_CHECK = "spot_check"  # drawn at random from those that the gate would publish
DOUBTFUL = "doubtful"  # too low to publish, and too high to reject
UNCERTAIN = "uncertain"  # put first by `rate --uncertain-first`
DECIDED = "decided"  # The gate published or rejected it, and it was rated all the same.
REASONS = NO_REASON, SPOT_CHECK, DOUBTFUL, UNCERTAIN, DECIDED


def review_reason(row: Row) -> str:
    """A `route` column with values other than the gate's is the user's own, and tells nothing."""
    column = find_column(row, "review_reason", "review reason")  # A spreadsheet's user may tidy the header.
    reason = as_text(row[column]).lower() if column else NO_REASON
    if reason not in REASONS:
        raise InputError(
            f"`review_reason` is {reason!r}, which `route` never writes. Restore it, or rename the column."
        )
    route = as_text(cell_at(row, "route")).lower()
    if route in (PUBLISH, REJECT):
        return reason or DECIDED
    return reason or (DOUBTFUL if route == REVIEW else NO_REASON)
