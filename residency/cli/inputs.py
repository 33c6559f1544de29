"""From the words on the command line to a pipeline's arguments."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import re
from collections.abc import Sequence
from typing import Any

from residency.core.errors import OptionError, choices
from residency.core.spec import Spec
from residency.formats.files import open_input
from residency.formats.locations import Location
from residency.formats.opening import Opening

_SPEC = re.compile(r"([a-z]+\d*)\[([\d, ]*)\]")
_WORDS = {"true": True, "false": False, "none": None}


def split_name(word: str) -> tuple[str, str]:
    """NAME=VALUE as a pair. Without a name, or if a file is called just that, the name is ""."""
    name, sign, value = word.partition("=")
    is_named = sign and re.fullmatch(r"\w+", name) and not os.path.exists(Location.of(word).path)
    return (name, value) if is_named else ("", word)


class Arguments:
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
        try:
            signature.bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise OptionError(
                f"The inputs do not fit {title}{signature}: {error}.\n"
                "Give them in that order, or as NAME=FILE and NAME=VALUE."
            ) from None

    @property
    def locations(self) -> list[Location]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Location)]

    def opened(self, opening: Opening) -> tuple[list[Any], dict[str, Any]]:
        arrays = {each: open_input(each, opening) for each in dict.fromkeys(self.locations)}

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
    if _takes_text(parameter):
        return _plain(text, parameter)
    location = Location.of(text)
    if text and location.kind is not None and (os.sep in text or not _is_literal(text)):
        return location
    if match := _SPEC.fullmatch(text):
        return Spec([int(n) for n in match[2].replace(",", " ").split()], match[1])
    looks_like_a_file = not is_named or os.sep in text or os.path.isfile(location.path)
    return location if looks_like_a_file and not _is_literal(text) else _plain(text, parameter)


def _takes_text(parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and (
        isinstance(parameter.default, str) or parameter.annotation in (str, "str")
    )


def _plain(text: str, parameter: inspect.Parameter | None) -> Any:
    if _takes_text(parameter) or not _is_literal(text):
        default = parameter and parameter.default
        if parameter and isinstance(default, int | float):
            wanted = "true or false" if isinstance(default, bool) else "a number"
            raise OptionError(
                f"{parameter.name}={text} is text, and its default is {default}.\n"
                f"Give {wanted}. For text, add quotes: {parameter.name}=\"'{text}'\""
            )
        return text
    value = _literal(text)
    if parameter and isinstance(parameter.default, float) and re.fullmatch(r"-?\d+,\d+", text):
        raise OptionError(
            f"{parameter.name}={text} could be a decimal comma or a pair.\n"
            f"Write {text.replace(',', '.')} or [{text}]."
        )
    return value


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
