"""VQAR: its config, its trained parts and the model that joins them."""
