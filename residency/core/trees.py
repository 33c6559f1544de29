"""Nested tuples, lists and dicts. Anything else, other subclasses included, is a leaf."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Path = tuple[Any, ...]
"""The keys and positions that lead to a leaf."""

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
    if type(tree) in _MAPPINGS:
        tree = tree.values()
    elif not (type(tree) in _SEQUENCES or _is_named_tuple(tree)):
        return [tree]
    found: list[Any] = []
    for item in tree:
        found += leaves(item)
    return found


def keyed_leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if type(tree) in _MAPPINGS:
        items = tree.items()
    elif type(tree) in _SEQUENCES or _is_named_tuple(tree):
        items = enumerate(tree)
    else:
        yield path, tree
        return
    for key, item in items:
        yield from keyed_leaves(item, (*path, key))


def subscripts(path: Path) -> str:
    return "".join([f"[{key!r}]" for key in path])


def named_leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf, with the expression that selects it from a tree called `name`."""
    return ((name + subscripts(path), leaf) for path, leaf in keyed_leaves(tree))


def replaced(tree: Any, others: Mapping[Path, Any]) -> Any:
    """A copy of `tree` with other leaves at some paths."""
    new = (others.get(path, leaf) for path, leaf in keyed_leaves(tree))
    return map_leaves(lambda _: next(new), tree)


def attributes_of(holder: object) -> list[Any]:
    """The leaves that an object holds in its attributes."""
    names = (name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ()))
    slots = [getattr(holder, name, None) for name in names]
    return leaves([*getattr(holder, "__dict__", {}).values(), *slots])


def map_named_leaves(function: Callable[[str, Any], Any], name: str, tree: Any) -> Any:
    if not isinstance(tree, (*_SEQUENCES, dict)):
        return function(name, tree)
    mapped = (function(*named) for named in named_leaves(name, tree))
    return map_leaves(lambda _: next(mapped), tree)


def is_among(thing: Any, others: Iterable[Any]) -> bool:
    """By identity. `in` would compare arrays element by element."""
    return any(thing is each for each in others)


def _is_named_tuple(tree: Any) -> bool:
    return issubclass(type(tree), tuple) and hasattr(tree, "_make")
