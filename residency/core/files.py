"""Writing a small file of text."""

import os
import uuid
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        temporary.write_text(text, encoding="utf-8")
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
