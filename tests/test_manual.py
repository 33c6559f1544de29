"""The manual's code runs and prints what is shown, its links resolve, and it omits no name."""

import dataclasses
import inspect
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

import residency as rs
from residency.cli import main
from residency.cli.parser import _parsers, parse
from residency.executor.options import PipelineOptions
from residency.ndimage import filters, rules
from residency.ops import signals
from residency.trace.options import KernelOptions
from tests.helpers import ROOT

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def section(page, heading):
    """The text under a heading, as far as the next one."""
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", prose(page), re.DOTALL | re.MULTILINE)[1]


def names_in(text):
    """The words and flags that are set as code."""
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", text))))


def first_column(text):
    return "\n".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(block):
    lines = [line for line in block.splitlines() if line.startswith("residency ")]
    return [shlex.split(line, comments=True)[1:] for line in lines]


def shows(shown, printed):
    """Whether `shown` is a part of `printed`, spacing apart. Three dots stand for any text."""
    parts = [re.escape(" ".join(part.split())) for part in shown.split("...")]
    return re.search(".*?".join(parts), " ".join(printed.split())) is not None


@each_page
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    """A text block straight after a Python block is its output.

    A Python block that starts with a file's name is saved, and the page's commands on it run.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    scope, printed, end = {}, "", None
    for fence in FENCE.finditer(read(page)):
        language, block = fence.groups()
        if language == "python":
            exec(compile(block, page.name, "exec"), scope)
            printed, end = capsys.readouterr().out, fence.end()
            if named := re.match(r"# (\w+\.py)\n", block):
                Path(named[1]).write_text(block, encoding="utf-8")
        elif language == "text" and fence.start() - 1 == end:
            assert shows(block, printed), printed
        elif language == "sh":
            for words in commands(block):
                file = getattr(parse(words), "pipeline", "").partition(":")[0]
                assert not Path(file).is_file() or main(words) == 0, words


@each_page
def test_a_pages_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^):]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


def test_the_readme_lists_every_page_once():
    listed = re.findall(r"\(docs/(.*?)\)", first_column(section(README, "Documentation")))
    assert sorted(listed) == sorted(page.name for page in DOCS.glob("*.md"))


def test_the_api_page_has_exactly_the_public_names():
    named = set(re.findall(r"\brs\.(\w+)", prose(DOCS / "api.md")))
    assert named == {*rs.__all__, "__version__"}


@pytest.mark.parametrize(
    ("page", "options"), [("api.md", PipelineOptions), ("kernels.md", KernelOptions)]
)
def test_a_table_has_exactly_the_options(page, options):
    assert names_in(first_column(section(DOCS / page, "Options"))) == set(options.__annotations__)


def test_the_api_page_names_every_kernel_option():
    assert (
        set(KernelOptions.__annotations__) - names_in(section(DOCS / "api.md", "Kernel")) == set()
    )


def test_the_api_page_has_exactly_the_methods_of_a_pipeline():
    named = re.findall(r"`p\.(\w+)\(", section(DOCS / "api.md", "Pipeline"))
    assert set(named) == {name for name in dir(rs.Pipeline) if not name.startswith("_")}


@pytest.fixture(scope="module")
def instances():
    """One of each public class, since some attributes are set only on instances."""
    x = np.ones(256, np.float32)
    kernel = rs.kernel(lambda x: x + 1, split=True)
    pipeline = rs.pipeline(kernel, device="simulated", strategy="streamed")
    run = pipeline.options(audit=True).run(x)
    reports = [run, run.plan, pipeline.compare(x), pipeline.breakeven(x, sizes=["1KiB"]), run.audit]
    others = [rs.Spec.of(x), kernel, pipeline, run.profile, run.crossings, *run.crossings]
    return {type(each).__name__: each for each in reports + others}


def is_plain_class(thing):
    return inspect.isclass(thing) and not issubclass(thing, Exception)


@pytest.mark.parametrize("name", [n for n in rs.__all__ if is_plain_class(getattr(rs, n))])
def test_the_api_page_names_every_attribute(name, instances):
    text = section(DOCS / "api.md", {"Crossing": "Crossings"}.get(name, name))
    public = {each for each in dir(instances[name]) if not each.startswith("_")}
    assert public - {"save", *dir(Mapping)} - names_in(text) == set()


def test_the_api_page_names_every_field_of_a_comparisons_row(instances):
    fields = {field.name for field in dataclasses.fields(instances["Comparison"]["naive"])}
    assert fields - names_in(section(DOCS / "api.md", "Comparison")) == set()


def test_the_scipy_page_has_exactly_the_functions_that_are_cut():
    page = DOCS / "scipy.md"
    assert names_in(first_column(section(page, "signal"))) == set(signals._HANDLERS)
    assert names_in(first_column(section(page, "ndimage"))) == {*rules._HANDLERS, *filters.__all__}


def test_the_command_line_page_has_every_command_and_exactly_the_flags():
    top, parsers = _parsers()
    actions = [action for parser in (top, *parsers.values()) for action in parser._actions]
    flags = {flag for action in actions for flag in action.option_strings} - {"-h"}
    page = DOCS / "command-line.md"
    assert set(parsers) - names_in(first_column(section(page, "The command line"))) == set()
    # The -m is Python's own.
    assert {name for name in names_in(prose(page)) if re.match(r"--?[a-z]", name)} == flags | {"-m"}
