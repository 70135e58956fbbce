"""The pretrained models that a reward reads photos and text with. They never learn."""
