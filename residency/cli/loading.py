"""Finding the pipeline that FILE.py:PIPELINE names."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import cloudpickle

from residency.api.pipeline import Pipeline, pipeline
from residency.core.errors import OptionError, choices


def load(text: str) -> Pipeline:
    """The name may be left out if the file has one pipeline. A kernel or a function will do too."""
    file, _, name = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    path = Path(file or text).expanduser()
    if path.suffix != ".py" or not path.is_file():
        raise OptionError(
            f"{path} is not a Python file{'' if path.exists() else ' that exists'}.\n"
            "Name the file and the pipeline first, as in clean.py:clean"
        )
    module = vars(_imported(path))
    known = [key for key, thing in module.items() if isinstance(thing, Pipeline)]
    if not name and len(known) == 1:
        (name,) = known
    if not callable(found := module.get(name)):
        fix = choices(name, known) if known else "Declare one with @rs.pipeline."
        fault = f"has no pipeline {name!r}" if name else f"needs a name, as in {path}:NAME"
        fault = fault if name or known else "has no pipeline"
        raise OptionError(f"{path} {fault}.\n{fix}")
    return found if isinstance(found, Pipeline) else pipeline(found)


def _imported(path: Path) -> ModuleType:
    """It can import its neighbours, as a script can, but its `__main__` part does not run."""
    name = f"{path.stem}_" if path.stem in {*sys.modules, *sys.stdlib_module_names} else path.stem
    loader = _Uncached(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # A worker could not import its classes.
    sys.path.insert(0, str(path.resolve().parent))
    argv, sys.argv = sys.argv, [str(path)]
    try:
        loader.exec_module(module)
    except SystemExit as error:
        error.add_note(
            f'{path} exits when it is imported. Put that under if __name__ == "__main__":'
        )
        raise
    finally:
        sys.argv = argv
    return module


class _Uncached(SourceFileLoader):
    """Cached bytecode would miss an edit of the same length within the same second."""

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError
