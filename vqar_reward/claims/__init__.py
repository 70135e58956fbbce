"""A caption's claims and the verdicts on them, as plain data and pure functions."""
