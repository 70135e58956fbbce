"""Any scorers side by side on the public sets: `public_sets` lists those, and `trials` says how each is scored."""
