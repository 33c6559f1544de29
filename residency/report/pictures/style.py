"""The pages' style. Every rule is under one class, so that a notebook around it is left alone."""

from residency.report.pictures.markup import Markup

_COLOURS = {
    "gpu": "#1b8a5a",
    "cpu": "#7a5cc2",
    "up": "#1f6fd0",
    "down": "#d9730d",
    "host": "#6b7785",
    "file": "#9a6b3f",
    "crossing": "#c9302c",
}
_RULES = {
    "": "font:14px/1.45 system-ui,sans-serif;color:#1d232a;background:#fff;max-width:1040px;"
    "margin:auto;padding:16px 20px;overflow-wrap:anywhere",
    "h1": "font-size:20px;margin:0;color:inherit",
    "h2": "font-size:16px;margin:26px 0 8px;color:inherit",
    "h3": "font-size:14px;margin:12px 0 4px;color:inherit",
    "p": "margin:6px 0;max-width:90ch",
    ".about": "color:#56616d",
    ".facts": "display:flex;flex-wrap:wrap;gap:10px 36px;margin:16px 0",
    ".facts b": "display:block;font-size:20px",
    ".facts span": "color:#56616d",
    ".legend": "display:flex;flex-wrap:wrap;gap:4px 16px;color:#56616d;margin:4px 0",
    ".legend i": "display:inline-block;width:11px;height:11px;margin-right:5px",
    ".legend i.dashed": "width:22px;height:4px;border-top:2px dashed",
    ".scroll": "max-height:760px;overflow:auto",
    ".pair": "display:flex;gap:16px",
    ".pair>*": "flex:0 1 500px;min-width:380px",
    ".heads": "position:sticky;top:0",
    ".heads h3": "background:#fff;margin:0;padding:6px 0",
    ".timeline": "overflow-x:auto",
    ".timeline svg": "min-width:760px",
    "table": "border-collapse:collapse;margin:0;font-size:inherit;color:inherit",
    "tr": "background:none",
    "th": "color:#56616d;font-weight:600;white-space:nowrap",
    ":is(td,th)": "text-align:left;padding:3px 18px 3px 0;border-bottom:1px solid #e4e8ec",
    "td": "overflow-wrap:break-word;max-width:46ch",
    ".right": "text-align:right;white-space:nowrap",
    ".bars table": "width:100%;table-layout:fixed",
    ".bars th:first-child": "width:16%",
    ".bar": "display:flex;align-items:center;gap:6px;white-space:nowrap",
    ".bar i": "height:13px;background:#1f6fd0;flex:none",
    "svg": "display:block;max-width:100%;height:auto;font:12px ui-monospace,monospace",
    "text": "fill:#1d232a;stroke:none;dominant-baseline:central",
    "text.end": "text-anchor:end",
    "text.middle": "text-anchor:middle",
    ".node text": "fill:#fff",
    ".node.data rect": "fill:#eef1f4;stroke:#9aa5b1",
    ".node.data text": "fill:#1d232a",
    ".grid": "stroke:#e4e8ec",
    ".lane": "fill:#f3f5f7",
    ".edge": "fill:none;stroke:#9aa5b1;stroke-width:1.4",
    ".edge.crossing": f"fill:none;stroke:{_COLOURS['crossing']};stroke-width:2",
    ".series": "fill:none;stroke-width:2",
    ".series.cpu": f"fill:none;stroke:{_COLOURS['cpu']}",
    ".series.gpu": f"fill:none;stroke:{_COLOURS['gpu']}",
    ".dashed": "stroke-dasharray:5 4",
    ".mark": "stroke:#1d232a",
}
_RULES |= {f".{k}": f"fill:{colour}" for k, colour in _COLOURS.items()}
_RULES |= {f"i.{k}": f"background:{colour}" for k, colour in _COLOURS.items()}
_RULES |= {f"text.{k}": f"fill:{_COLOURS[k]};font-weight:600" for k in ("up", "down")}

STYLE = Markup("".join(f".residency {selector}{{{rule}}}" for selector, rule in _RULES.items()))
