"""What the outputs of each kind of model mean, and how they are scored."""
