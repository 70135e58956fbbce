"""The scorer interface, and the scorers that implement it."""
