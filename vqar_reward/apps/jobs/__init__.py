"""Scoring whole datasets: resumable, spread over processes, and in flat memory."""
