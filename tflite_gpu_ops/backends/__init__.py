"""The back ends, and what they share: the choice between them, launches and the kernel cache."""
