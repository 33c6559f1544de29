"""From the words on the command line to a pipeline's arguments."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from residency.core.errors import OptionError, choices
from residency.core.spec import Spec
from residency.io.formats.series import arrays_in
from residency.io.locations import Location, is_zarr

_SPEC = re.compile(r"([a-z]+\d*)\[([\d, ]*)\]")
_WORDS = {"true": True, "false": False, "none": None}


def split_name(word: str) -> tuple[str, str]:
    """NAME=VALUE as a pair. Without a name, or if a file is called just that, the name is ""."""
    name, sign, value = word.partition("=")
    is_named = sign and re.fullmatch(r"\w+", name) and not os.path.exists(Location.of(word).path)
    return (name, value) if is_named else ("", word)


class CommandArguments:
    """They are matched to the parameters before any file is opened."""

    def __init__(
        self, title: str, signature: inspect.Signature, words: Sequence[str], plain: Sequence[str]
    ) -> None:
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        parameters = signature.parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        given = [(*split_name(word), False) for word in words]
        given += [(*_named(word), True) for word in plain]
        for name, text, is_plain in given:
            if not name:
                parameter = next(iter(positional[len(self.args) :]), None)
                self.args.append(_value(text, parameter, is_named=False))
            elif name in self.kwargs:
                raise OptionError(f"{name} is given twice.\nGive it once.")
            elif name not in parameters and not takes_any:
                raise OptionError(
                    f"{title} has no parameter {name!r}.\n{choices(name, parameters)}"
                )
            elif is_plain:
                self.kwargs[name] = _plain(text, parameters.get(name))
            else:
                self.kwargs[name] = _value(text, parameters.get(name), is_named=True)
        required = {name for name, each in parameters.items() if each.default is each.empty}
        texts = ((name, text) for name, text in self.kwargs.items() if isinstance(text, str))
        self.taken_as_text = [f"{name}={text}" for name, text in texts if name in required]
        try:
            signature.bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise OptionError(
                f"The inputs do not fit {title}{signature}: {error}.\n"
                "Give them in that order, or as NAME=FILE and NAME=VALUE. Put a glob in quotes."
            ) from None

    def opened(self, open_source: Callable[[Location], Any]) -> tuple[list[Any], dict[str, Any]]:
        files = (each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Location))
        arrays = {each: open_source(each) for each in dict.fromkeys(files)}

        def opened(value: Any) -> Any:
            return arrays[value] if isinstance(value, Location) else value

        return list(map(opened, self.args)), {k: opened(v) for k, v in self.kwargs.items()}


def _named(word: str) -> tuple[str, str]:
    name, sign, value = word.partition("=")
    if not (name and sign):
        raise OptionError(f"--param {word} has no name.\nWrite NAME=VALUE.")
    return name, value


def _value(text: str, parameter: inspect.Parameter | None, *, is_named: bool) -> Any:
    """A location, a spec, or a plain value."""
    if _kind_of(parameter) is str:
        return _plain(text, parameter)
    if _is_literal(text) and _is_list_of_files(listed := _literal(text)):
        return Location.of_list(listed)
    location = Location.of(text)
    if text and not _SPEC.fullmatch(text) and location.kind is not None:
        if not _is_literal(text):
            return location
        is_data = is_zarr(location.path) or (location.path.is_dir() and arrays_in(location.path))
        if is_data and _kind_of(parameter) is None:
            raise OptionError(
                f"{text} could be a folder or a plain value.\n"
                f"Write {text}/ for the folder, or use --param NAME={text}"
            )
    if match := _SPEC.fullmatch(text):
        return Spec([int(n) for n in match[2].replace(",", " ").split()], match[1])
    looks_like_a_file = not is_named or os.sep in text or os.path.isfile(location.path)
    return location if looks_like_a_file and not _is_literal(text) else _plain(text, parameter)


def _is_list_of_files(value: Any) -> bool:
    items = value if isinstance(value, list) else []
    return bool(items) and all(isinstance(x, str) and x and Location.of(x).kind for x in items)


def _kind_of(parameter: inspect.Parameter | None) -> type | None:
    """The kind of plain value that its annotation or its default calls for."""
    if parameter is None:
        return None
    for kind in (str, bool, int, float):
        if type(parameter.default) is kind or parameter.annotation in (kind, kind.__name__):
            return kind
    return None


def _plain(text: str, parameter: inspect.Parameter | None) -> Any:
    kind, name = _kind_of(parameter), parameter and parameter.name
    if kind is str or (kind is None and not _is_literal(text)):
        return text
    if not _is_literal(text):
        raise OptionError(
            f"{name}={text} is text.\nGive {'true or false' if kind is bool else 'a number'}. "
            f"For text, add quotes: {name}=\"'{text}'\""
        )
    if kind is float and re.fullmatch(r"-?\d+,\d+", text):
        raise OptionError(
            f"{name}={text} could be a decimal comma or a pair.\n"
            f"Write {text.replace(',', '.')} or [{text}]."
        )
    return _literal(text)


def _is_literal(text: str) -> bool:
    try:
        _literal(text)
    except (ValueError, SyntaxError, TypeError):
        return False
    return True


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return ast.literal_eval(text)
