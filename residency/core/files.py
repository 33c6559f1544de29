"""The user's cache folder, and writing a file whole."""

import os
import sys
import uuid
from pathlib import Path
from typing import Any


def cache_folder() -> Path:
    if given := os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA"):
        return Path(given, "residency")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "residency"


def write_whole(path: Path, *parts: Any) -> None:
    """From text or buffers. A reader sees the old file or the new one, never a part."""
    target = path.resolve() if path.is_symlink() else path
    temporary = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary.open("wb") as file:
            file.writelines(part.encode() if isinstance(part, str) else part for part in parts)
        os.replace(temporary, target)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
