"""Nested tuples, lists and dicts. Anything else, other subclasses included, is a leaf."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_SEQUENCES = (tuple, list)
_MAPPINGS = (dict, OrderedDict)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` with `function` applied to each leaf, in the order of `named_leaves`."""
    kind = type(tree)
    if kind in _SEQUENCES:
        return kind([map_leaves(function, item) for item in tree])
    if kind in _MAPPINGS:
        return kind((key, map_leaves(function, item)) for key, item in tree.items())
    if _is_named_tuple(tree):
        return kind._make(map_leaves(function, item) for item in tree)
    return function(tree)


def structure(tree: Any) -> object:
    """Equal for trees that differ only in their leaves."""
    kind = type(tree)
    if kind in _MAPPINGS:
        return kind, *((type(key), key, structure(item)) for key, item in tree.items())
    return (kind, *map(structure, tree)) if kind in _SEQUENCES or _is_named_tuple(tree) else None


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def named_leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf, with the expression that selects it from a tree called `name`."""
    if type(tree) in _MAPPINGS:
        items = tree.items()
    elif type(tree) in _SEQUENCES or _is_named_tuple(tree):
        items = enumerate(tree)
    else:
        yield name, tree
        return
    for key, item in items:
        yield from named_leaves(f"{name}[{key!r}]", item)


def map_named_leaves(function: Callable[[str, Any], Any], name: str, tree: Any) -> Any:
    if not isinstance(tree, (*_SEQUENCES, dict)):
        return function(name, tree)
    mapped = (function(*named) for named in named_leaves(name, tree))
    return map_leaves(lambda _: next(mapped), tree)


def is_among(thing: Any, others: Iterable[Any]) -> bool:
    """By identity. `in` would compare arrays element by element."""
    return any(thing is each for each in others)


def _is_named_tuple(tree: Any) -> bool:
    return isinstance(tree, tuple) and hasattr(tree, "_make")
