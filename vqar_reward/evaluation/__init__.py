"""Measuring a reward against people."""
