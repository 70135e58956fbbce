"""VQAR. Start at `VQARReward.forward` in `model.py`. Each other file holds one of its parts."""
