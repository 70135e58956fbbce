"""Watching a reward, and the captions that it teaches, during a run."""
