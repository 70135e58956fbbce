"""What can be read from a caption, or done to it, without its photo."""
