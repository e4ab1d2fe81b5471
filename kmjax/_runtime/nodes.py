"""The base of the small pytrees that a direct call reads many times."""

import equinox as eqx


class Node(eqx.Module):
    """A module whose methods are plain bound methods, and so no pytrees.

    Equinox builds a module at each access to a method, which took a third of a small direct call.
    """

    __getattribute__ = object.__getattribute__  # type: ignore[assignment]
