"""Plotly figures as plain dicts, which take no time to build."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

type Figure = dict[str, Any]
_MOST_POINTS = 1500
_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#64748b")


def label(text: object) -> str:
    """Plotly reads a few HTML tags in every label."""
    return html.escape(str(text), quote=False)


def curve(name: str, x: np.ndarray, y: np.ndarray, **style: Any) -> dict[str, Any]:
    """The finite points; of a long run, the means of neighbouring ones."""
    kept = np.isfinite(y)
    x, y = x[kept], y[kept]
    if len(x) > _MOST_POINTS:
        starts = np.linspace(0, len(x), _MOST_POINTS, endpoint=False).astype(int)
        x, y = (np.add.reduceat(values, starts) / np.diff(starts, append=len(values)) for values in (x, y))
    mode = "lines+markers" if len(x) < 40 else "lines"
    return {"name": label(name), "x": x.tolist(), "y": y.astype(np.float32).round(12).tolist(), "mode": mode, **style}


def figure(title: str, traces: Sequence[Mapping[str, Any]], x: str = "step", y: str = "", **x_axis: Any) -> Figure:
    axis = {"gridcolor": "#e5e7eb", "zeroline": False, "automargin": True, "exponentformat": "e"}
    layout = {
        "title": {"text": label(title), "x": 0.02, "font": {"size": 15}},
        "xaxis": axis | {"title": {"text": label(x)}, **x_axis},
        "yaxis": axis | {"title": {"text": label(y)}},
        "margin": {"l": 50, "r": 15, "t": 40, "b": 45},
        "height": 300,
        "colorway": _COLOURS,
        "showlegend": len(traces) > 1,
        "font": {"family": "system-ui, sans-serif"},
    }
    return {"data": list(traces), "layout": layout}


def marks(title: str, plot: Mapping[str, Any]) -> Figure:
    """A sample's own points, such as a piano roll. The first series is drawn as a frame for the others."""
    traces = []
    for number, (name, points) in enumerate(plot["series"].items()):
        marker = {"symbol": "square", "size": 6} if number else {"symbol": "square-open", "size": 12}
        x, y = ([point[at] for point in points] for at in (0, 1))
        traces.append({"name": label(name), "x": x, "y": y, "mode": "markers", "marker": marker})
    return figure(title, traces, plot["x"], plot["y"])
