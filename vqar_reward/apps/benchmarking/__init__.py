"""Any scorers side by side on the public sets: `sets` lists those, and `trials` says how each is scored."""
