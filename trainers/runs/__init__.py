"""What a recipe does around its trainer: flags, inputs, the output folder and the model card."""
