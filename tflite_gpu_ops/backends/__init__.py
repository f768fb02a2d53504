"""The back ends, and what they share: the choice between them, launches and the kernel cache."""

from ..checkout import find_backends_at_root

find_backends_at_root()
