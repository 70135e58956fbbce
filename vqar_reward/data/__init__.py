"""Readers for photos, captions and ratings."""
