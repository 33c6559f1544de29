"""Reports as pages: whole in themselves, legible at any size, and with names that stay text."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest

import residency as rs
from residency.core.spans import COMPUTE, STREAMS, UPLOADS, Span
from residency.report.breakeven import Breakeven, Point
from residency.report.pictures.curve import curve
from residency.report.pictures.markup import cut_short
from residency.report.pictures.timeline import timeline
from tests.commands import left
from tests.helpers import add_one, along_rows, double, negate_on_cpu, numbers
from tests.stand_ins import as_cupy

X = numbers(256, 1024)
NAMES = {
    'a</title></svg><u id="name">&amp;</u>z': 'a</title></svg><u id="name">&amp;</u>z',
    "\" data-name='x' <!-- ]]>z": "\" data-name='x' <!-- ]]>z",
    "red\x1b[31m\r\n\0\x9b\u202e\ud800": r"red\x1b[31m\r\n\x00\x9b\u202e\ud800",
    "平滑化" * 8: "平滑化" * 8,
}
HTML = {"html", "head", "meta", "title", "body", "style", "div", "section", "h1", "h2", "h3", "p"}
HTML |= {"b", "i", "span", "table", "tbody", "tr", "th", "td"}
TAGS = HTML | {"svg", "g", "rect", "text", "line", "path", "polyline", "circle"}
GEOMETRY = {"x", "y", "x1", "y1", "x2", "y2", "cx", "cy", "r", "rx", "d", "points", "viewBox"}
ATTRIBUTES = GEOMETRY | {"width", "height", "class", "style", "role", "aria-label", "lang"}
ATTRIBUTES |= {"charset", "name", "content", "http-equiv"}
VIEWS = {
    "plan": ["By strategy", "Graph", "Crossings", "Plan"],
    "run": ["Timeline (modelled)", "By strategy", "Graph", "Crossings", "Plan"],
    "comparison": ["By strategy", "Graph", "Timelines (modelled)"],
    "breakeven": ["Break-even", "Sizes"],
}


def mixed(x):
    return along_rows(negate_on_cpu(double(add_one(x))))


def long(x):
    made = [x]
    for at in range(160):
        x = (negate_on_cpu if at % 10 == 9 else along_rows if at % 2 else add_one)(x)
        made.append(x := x + made[at // 2] if at % 4 == 3 else x)
    return x


def wide(*many):
    return rs.kernel(lambda *arrays: tuple(each + 1 for each in arrays))(*many)


def named(name, fn):
    fn.__name__ = fn.__qualname__ = name
    return fn


def simulated(fn, strategy="streamed", **options):
    return rs.pipeline(fn, device="simulated", strategy=strategy, **options)


def every_report(pipeline):
    return {
        "plan": pipeline.plan(X),
        "run": pipeline.run(X),
        "comparison": pipeline.compare(X),
        "breakeven": pipeline.breakeven(X, sizes=["4KiB", "64KiB", "1MiB"]),
    }


@pytest.fixture(scope="module")
def reports():
    return every_report(simulated(mixed, chunk_bytes="256KiB"))


@pytest.fixture(scope="module")
def oddly_named():
    def chain(x):
        for name in NAMES:
            x = rs.kernel(named(name, lambda x: x + 1), split=0)(x)
        return x

    return every_report(simulated(named(" ".join(NAMES), chain), fuse=False))


@pytest.fixture(scope="module")
def many_steps():
    return simulated(long, "resident").run(np.zeros((4, 1), np.float32))


@pytest.fixture(scope="module")
def many_chunks():
    return simulated(add_one, chunk_bytes=64).run(numbers(10_000, 16))


@pytest.fixture
def page(tmp_path):
    def saved(report, **options):
        return parsed(report.save(tmp_path / "report.html", **options).read_text("utf-8"))

    return saved


def parsed(markup):
    """As XML, which forgives no loose tag, bare ampersand or control character."""
    return ElementTree.fromstring(re.sub(r"(<meta [^>]*)>", r"\1/>", markup))


def words(root, path):
    return [each.text for each in root.iterfind(f".//{path}")]


def section(root, title):
    (found,) = (each for each in root.iter("section") if each[0].text.startswith(title))
    return found


def steps(panel):
    nodes = ((side, words(panel, f"g[@class='node {side}']/text")) for side in ("cpu", "gpu"))
    return {name: side for side, names in nodes for name in names}


def marks(panel):
    """Each node's name, with the arrows in its row."""
    rows = {text.get("y"): text.text for text in panel.iterfind("g[rect]/text")}
    found = (text for text in panel.iter("text") if text.get("class") in ("up", "down"))
    return [(rows[text.get("y")], text.text) for text in found]


def lanes(picture):
    """The shapes in each lane, without its label and ground."""
    return {lane[0].text: lane[2:] for lane in picture.iter("g")}


def assert_self_contained(root):
    assert {each.tag for each in root.iter()} <= TAGS
    assert {key for each in root.iter() for key in each.attrib} <= ATTRIBUTES
    styles = [*words(root, "style"), *(each.get("style", "") for each in root.iter())]
    assert not re.search(r"url\(|@import|//", "".join(styles))


@pytest.mark.parametrize("kind", VIEWS)
def test_a_page_has_its_views_and_refers_to_nothing_outside(reports, page, kind):
    root = page(reports[kind])
    assert words(root, "h2") == VIEWS[kind]
    assert words(root, "h1") == words(root, "head/title") == ["mixed(x float32[256,1024])"]
    assert_self_contained(root)
    policy = root.find("head/meta[@http-equiv='Content-Security-Policy']")
    assert policy.get("content").startswith("default-src 'none'")


@pytest.mark.parametrize("kind", VIEWS)
def test_a_notebook_shows_the_same_and_keeps_its_own_style(reports, page, kind):
    shown = parsed(reports[kind]._repr_html_())
    assert ElementTree.tostring(shown) == ElementTree.tostring(page(reports[kind]).find("body/div"))
    selectors = re.findall(r"([^{}]+)\{", re.sub(r":is\(.*?\)", "", shown.find("style").text))
    assert {each.split()[0] for group in selectors for each in group.split(",")} == {".residency"}
    assert shown.get("class") == "residency"


@pytest.mark.parametrize("kind", ["plan", "run"])
def test_the_graph_has_sides_and_crossings_beside_the_naive_ones(reports, page, kind):
    naive, planned = section(page(reports[kind]), "Graph").iter("svg")
    assert naive.get("aria-label").startswith("naive: 6 crossings")
    assert steps(naive) == steps(planned) == reports["plan"].placement
    up, down = "↑ 1.0 MiB", "↓ 1.0 MiB"
    on_gpu = ("add_one", "double", "along_rows")
    assert marks(naive) == [(step, mark) for step in on_gpu for mark in (up, down)]
    assert marks(planned) == [("add_one", up), ("double", down), *marks(naive)[-2:]]
    assert words(naive, "path[@class='edge']/title") == []
    assert words(planned, "path[@class='edge']/title") == ["add_one: float32[256,1024]"]


def test_a_run_on_the_cpu_has_one_graph_and_no_streams(page):
    root = page(rs.pipeline(mixed, strategy="cpu").run(X))
    (panel,) = section(root, "Graph").iter("svg")
    assert set(steps(panel).values()) == {"cpu"} and not marks(panel)
    drawn = lanes(section(root, "Timeline"))
    assert any(name.startswith("CPU kernel") for name in drawn) and not set(drawn) & set(STREAMS)


def test_the_timeline_has_each_span_in_its_stream(reports, page):
    run = reports["run"]
    (picture,) = section(page(run), "Timeline").iter("svg")
    ground = picture.find("g/rect")
    for stream in STREAMS:
        places = [float(bar.get("x")) - float(ground.get("x")) for bar in lanes(picture)[stream]]
        starts = [span.start for span in run.profile.spans if span.lane == stream]
        scale = float(ground.get("width")) / run.profile.seconds
        assert starts and places == pytest.approx([scale * each for each in starts], abs=0.01)


def test_the_bars_are_in_proportion_to_each_strategy(reports, page):
    comparison = reports["comparison"]
    _, *rows = section(page(comparison), "By strategy").iter("tr")
    assert [row[0].text for row in rows] == list(comparison)
    widths = [[float(bar.get("style")[6:-1]) for bar in row.iter("i")] for row in rows]
    figures = [(m.crossings.count, m.crossings.nbytes, m.seconds) for m in comparison.values()]
    found, expected = (np.divide(each, np.max(each, axis=0)) for each in (widths, figures))
    np.testing.assert_allclose(found, expected, atol=0.002)


def test_a_break_even_curve_joins_another_page(reports, page):
    added = section(page(reports["comparison"], breakeven=reports["breakeven"]), "Break-even")
    assert len(added.findall(".//polyline")) == 4 and len(added.findall(".//circle")) == 6


def test_the_crossover_is_marked_where_the_curves_meet():
    times = {"cpu": [1e-3, 1e-2, 1e-1], "gpu": [1e-2] * 3}
    root = parsed(curve([2**10, 2**20, 2**30], times, times, 2**20))
    cpu, gpu = (root.findall(f".//circle[@class='{side}']")[1] for side in times)
    assert cpu.get("cy") == gpu.get("cy")
    assert cpu.get("cx") == root.find(".//line[@class='mark dashed']").get("x1")
    assert "GPU faster from 1.0 MiB" in words(root, "text")


def test_an_audit_has_a_page(rig, page):
    cuda = as_cupy(rig)
    with rs.audit() as audit:
        cuda.asarray(cuda.asarray(X).get())
    root = page(audit)
    assert words(root, "h2") == ["Findings", "Copies by line"]
    assert words(root, "b")[:2] == [str(audit.crossings), str(audit.avoidable)] == ["3", "2"]
    assert_self_contained(root)


@pytest.mark.parametrize("kind", VIEWS)
def test_names_stay_text_on_the_page_and_in_the_terminal(oddly_named, page, kind):
    root, printed = page(oddly_named[kind]), str(oddly_named[kind])
    assert_self_contained(root)
    assert printed.replace("\n", "").isprintable()
    for shown in NAMES.values():
        assert shown in printed and shown in root.find(".//h1").text
        tips = words(root, "svg/g/title")
        assert kind == "breakeven" or any(tip.startswith(shown) for tip in tips)


def test_names_stay_text_in_a_trace(oddly_named, tmp_path):
    trace = json.loads(oddly_named["run"].save(tmp_path / "trace.json").read_bytes())
    names = "".join(event["name"] for event in trace["traceEvents"])
    assert names.isprintable() and next(iter(NAMES)) in names


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("ten_places", "ten_places"),
        ("smoothing#12", "smoot…g#12"),
        ("平滑化平滑化#12", "平滑…化#12"),
    ],
)
def test_a_long_name_keeps_its_end(name, shown):
    assert cut_short(name, 10) == shown


def test_200_steps_each_have_a_row_and_every_crossing_a_mark(many_steps, page):
    root, plan = page(many_steps), many_steps.plan
    assert len(plan.placement) == 200 and len(many_steps._repr_html_()) < 300_000
    panels = section(root, "Graph").iter("svg")
    for panel, crossings in zip(panels, (plan.naive_crossings, plan.crossings), strict=True):
        assert len({box.get("y") for box in panel.iter("rect")}) == 202
        counts = (re.match(r"\d*", mark)[0] or 1 for _, mark in marks(panel))
        assert sum(map(int, counts)) == crossings.count


def test_10000_chunks_show_as_shares_with_a_few_enlarged(many_chunks, page):
    shown = section(page(many_chunks), "Timeline")
    whole, enlarged = map(lanes, shown.iter("svg"))
    assert [[shape.tag for shape in whole[stream]] for stream in STREAMS] == [["path"]] * 3
    assert words(shown, "h3")[0].startswith("10 of 10,000 chunks")
    assert len(enlarged[COMPUTE]) == 10
    assert all(float(bar.get("width")) > 20 for bar in enlarged[COMPUTE])
    assert len(many_chunks._repr_html_()) < 40_000 and str(many_chunks).count("\n") < 40


def test_a_crowded_lane_is_as_high_as_it_was_busy():
    def drawn(count):
        spans = [Span("copy-in", UPLOADS, "x", at, at + 0.5) for at in range(count)]
        return parsed(timeline(spans, count, "half busy"))

    root = drawn(3920)
    ground, (area,) = root.find(".//rect"), lanes(root)[UPLOADS]
    top, height = float(ground.get("y")), float(ground.get("height"))
    assert f"V{top + height / 2:g}h{ground.get('width')}V" in area.get("d")
    assert "how busy" in "".join(root.itertext())
    assert "how busy" not in "".join(drawn(20).itertext())


@pytest.mark.parametrize(
    ("kind", "name", "fault"),
    [
        ("run", "report.pdf", r"End its name in \.html, or in \.json"),
        ("run", "report", r"End its name in \.html"),
        ("plan", "trace.json", "only a run has a trace"),
        ("comparison", "missing/report.html", "is in no folder"),
        ("breakeven", "folder.html", "is a folder"),
        ("plan", None, "is not a file name"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(reports, folder, kind, name, fault):
    Path("folder.html").mkdir()
    before = left()
    with pytest.raises(rs.OptionError, match=fault):
        reports[kind].save(name)
    assert left() == before


def test_what_a_file_cannot_hold_is_refused(reports, folder):
    before = left()
    for name, added in [("trace.json", reports["breakeven"]), ("report.html", reports["plan"])]:
        with pytest.raises(rs.OptionError, match=f"cannot go into {name}"):
            reports["run"].save(name, breakeven=added)
    with pytest.raises(rs.OptionError, match="profile=False"):
        simulated(add_one, profile=False).run(X).save("trace.json")
    assert left() == before


@pytest.mark.parametrize(
    ("line", "view"),
    [
        ("plan p.py:turn x.npy", "Graph"),
        ("run p.py:turn x.npy -o y.npy", "Timeline"),
        ("compare p.py:turn x.npy", "By strategy"),
        ("breakeven p.py:turn x.npy --sizes 1KiB,4KiB", "Break-even"),
        ("demo --size 64KiB", "By strategy"),
    ],
)
def test_the_commands_write_a_report(command, line, view):
    assert command(*line.split(), "--device", "simulated", "--report", "r.html").out
    root = parsed(Path("r.html").read_text("utf-8"))
    assert len(section(root, view)) > 1
    assert_self_contained(root)


RUN = ("run", "p.py:turn", "x.npy", "--device", "simulated", "--strategy", "streamed")


def test_a_run_replaces_its_earlier_page_and_trace(command):
    both = ("--report", "r.html", "--report", "t.json")
    command(*RUN, "-o", "y.npy", *both)
    command(*RUN[:-1], "naive", "-o", "z.npy", *both)
    assert json.loads(Path("t.json").read_bytes())["otherData"]["strategy"] == "naive"
    assert 'strategy "naive"' in words(parsed(Path("r.html").read_text("utf-8")), "p")[0]


@pytest.mark.parametrize("name", ["index.html", "settings.json"])
def test_a_file_that_is_no_report_is_replaced_only_by_force(command, name):
    Path(name).write_text("mine")
    assert "is no report" in command(*RUN, "-o", "y.npy", "--report", name, status=2).err
    assert Path(name).read_text() == "mine" and "y.npy" not in left()
    command(*RUN, "-o", "y.npy", "--report", name, "--force")
    assert b"Residency" in Path(name).read_bytes()


@pytest.mark.parametrize("name", ["r.txt", "missing/r.html"])
def test_a_bad_report_name_stops_the_command_before_any_work(command, name):
    said = command(*RUN, "-o", "y.npy", "--report", name, status=2)
    assert name in said.err and not said.out and "y.npy" not in left()


#: Each page reports its own layout to the page that holds it in a frame.
MEASURE = """<script>
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const box = element => element.getBoundingClientRect();
const within = (a, b) => a.left > b.left - 1 && a.right < b.right + 1
    && a.top > b.top - 1 && a.bottom < b.bottom + 1;
const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
addEventListener("load", () => {
  const faults = [], page = document.documentElement;
  for (const svg of all("svg")) {
    const texts = all("text", svg), boxes = texts.map(box);
    if (12 * svg.getScreenCTM().a < 9) faults.push("small letters: " + svg.ariaLabel);
    texts.forEach((text, at) => {
      const holder = text.closest(".node")?.querySelector("rect") ?? svg;
      if (!within(boxes[at], box(holder))) faults.push("outside: " + text.textContent);
      if (boxes.slice(0, at).some(other => meet(boxes[at], other)))
        faults.push("overlap: " + text.textContent);
    });
  }
  for (const bar of all(".bar"))
    if (bar.scrollWidth > box(bar.closest("td")).width) faults.push("bar: " + bar.textContent);
  for (const head of all("h1, h2, h3"))
    if (head.scrollWidth > head.clientWidth) faults.push("cut off: " + head.textContent);
  const [naive, planned] = all(".pair svg").map(box);
  if (planned && (naive.top != planned.top || naive.right > planned.left
      || Math.abs(naive.height - planned.height) > 1)) faults.push("graphs not side by side");
  if (page.scrollWidth > page.clientWidth) faults.push("wider than the window");
  const elements = all(":not(script)"), fill = each => getComputedStyle(each).fill;
  parent.postMessage({
    name: window.name,
    width: innerWidth,
    faults,
    texts: all("text").length,
    tags: [...new Set(elements.map(each => each.localName))],
    attributes: [...new Set(elements.flatMap(each => each.getAttributeNames()))],
    heading: document.querySelector("h1").textContent,
    colours: [...new Set(all(".node rect").map(fill))],
  }, "*");
});
</script>"""
COLLECT = """<!DOCTYPE html><meta charset="utf-8"><pre></pre><script>
addEventListener("message", event =>
  document.querySelector("pre").append(encodeURIComponent(JSON.stringify(event.data)) + " "));
</script>"""
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --virtual-time-budget=5000 --dump-dom"
WIDTHS = (1200, 760)


@pytest.fixture(scope="module")
def chromium():
    found = shutil.which("chromium") or shutil.which("chromium-browser")
    return found or pytest.skip("needs chromium on the PATH")


@pytest.fixture(scope="module")
def layouts(chromium, tmp_path_factory, reports, oddly_named, many_steps, many_chunks):
    """What the browser measured on each page, in a wide window and in a notebook's column."""
    folder = tmp_path_factory.mktemp("pages")
    sizes = [1000 * 2**10 * 2**power for power in range(21)]
    points = [
        Point(
            nbytes=n, predicted_cpu=n / 9e11, measured_cpu=n / 1e12, predicted_gpu=1, measured_gpu=1
        )
        for n in sizes
    ]
    pages = reports | {f"named-{kind}": report for kind, report in oddly_named.items()}
    pages |= {"steps": many_steps, "chunks": many_chunks}
    pages["sizes"] = Breakeven("many sizes", points, [], modelled=False)
    pages["wide"] = simulated(wide).plan(*[rs.Spec(85 * 256, "f4")] * 12)
    frames = []
    for name, report in pages.items():
        path = report.save(folder / f"{name}.html")
        allowed = re.sub("<meta http-equiv[^>]*>", "", path.read_text("utf-8"))
        path.write_text(allowed.replace("</body>", f"{MEASURE}</body>"), "utf-8")
        frames += [f'<iframe name="{name}" src="{path.name}" width="{w}"></iframe>' for w in WIDTHS]
    (index := folder / "index.html").write_text(COLLECT + "".join(frames))
    flags = [*FLAGS.split(), f"--user-data-dir={folder / 'browser'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run(
        [chromium, *flags, index.as_uri()], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    sent = re.search("<pre>(.*?)</pre>", done.stdout)[1].split()
    found = {(each["name"], each["width"]): each for each in map(json.loads, map(unquote, sent))}
    assert set(found) == {(name, width) for name in pages for width in WIDTHS}
    return found


def test_in_a_browser_no_text_overlaps_leaves_its_place_or_shrinks_away(layouts):
    assert {key: each["faults"] for key, each in layouts.items() if each["faults"]} == {}
    assert all(each["texts"] >= 5 for each in layouts.values())


def test_in_a_browser_no_element_comes_from_a_name(layouts):
    for each in layouts.values():
        assert set(each["tags"]) <= TAGS and set(each["attributes"]) <= ATTRIBUTES
    for kind in VIEWS:
        assert layouts[f"named-{kind}", 1200]["heading"].startswith(" ".join(NAMES.values()))


def test_in_a_browser_data_and_each_side_have_their_own_colour(layouts):
    assert len(layouts["plan", 1200]["colours"]) == 3
