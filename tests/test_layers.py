"""What `lint-imports` needs, if it is to hold all of the package to the documented layers."""

import re
import tomllib

from tests.helpers import ROOT


def test_the_checked_layers_are_the_documented_ones():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    contracts = settings["tool"]["importlinter"]["contracts"]
    (layers,) = (each["layers"] for each in contracts if each["type"] == "layers")
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.partition("| In `residency/` |")[2].partition("\n\n")[0]
    documented = re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
    assert layers == ["__main__", *(row.replace("`", "").replace(",", " |") for row in documented)]


def test_every_folder_of_code_is_a_package():
    """The linter does not look into a folder without `__init__.py`, though a wheel includes it."""
    files = [path.relative_to(ROOT) for path in (ROOT / "residency").rglob("*.py")]
    folders = {folder for path in files for folder in path.parents[:-1]}
    assert [folder for folder in folders if folder / "__init__.py" not in files] == []
