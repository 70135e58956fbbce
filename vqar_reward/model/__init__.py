"""The frozen encoders and the trained head."""
