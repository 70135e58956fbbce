"""Loading a finished captioner, prompting it and generating from it."""
