"""Collecting people's votes on captions, and checking how far they can be trusted."""
