"""Fitting and calibrating a reward."""
