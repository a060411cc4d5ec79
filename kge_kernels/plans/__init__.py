"""Plans: a call that repeats is recorded once, as allocations and launches, and then replayed.

A replay runs the kernels of the ordinary path with the same arguments, as one autograd node, and none of the
Python that chose them. docs/architecture.md says which calls get a plan, and why it is never stale.
"""

from .cache import Watched, planned

__all__ = ["Watched", "planned"]
