"""report.html: one file that asks the network for nothing. Its figures are plain dicts, which are quick to build."""

import html
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from raymill import storage
from raymill.config.loading import flatten, read_values
from raymill.run.folder import RunFolder
from raymill.run.metrics import base_name, read_columns
from raymill.sweeps.folder import SweepFolder, shown

type Figure = dict[str, Any]
_MOST_POINTS = 1500
_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#64748b")
_MOST_TRIAL_CURVES, _MOST_PLOTS, _MOST_PREVIEWS = 40, 6, 50
_SPEED_STEPS = 20


def label(text: object) -> str:
    """Plotly reads a few HTML tags in every label."""
    return html.escape(str(text), quote=False)


def _thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means of neighbouring points, and the spikes: those that lie twice as far from theirs as is usual."""
    starts = np.linspace(0, len(x), _MOST_POINTS, endpoint=False).astype(int)
    counts = np.diff(starts, append=len(x))
    mean_x, mean_y = (np.add.reduceat(values, starts) / counts for values in (x, y))
    away = np.abs(y - np.repeat(mean_y, counts))
    furthest = np.maximum.reduceat(away, starts)
    unusual = np.flatnonzero(furthest > 2 * np.median(furthest[counts > 1]) + 1e-9 * np.abs(mean_y))
    spikes = [starts[at] + away[starts[at] :][: counts[at]].argmax() for at in unusual]
    x, y = np.append(mean_x, x[spikes]), np.append(mean_y, y[spikes])
    return x[order := np.argsort(x)], y[order]


def curve(name: str, x: np.ndarray, y: np.ndarray, **style: Any) -> dict[str, Any]:
    """The finite points; of a long run, fewer."""
    kept = np.isfinite(y)
    x, y = _thinned(x[kept], y[kept]) if kept.sum() > _MOST_POINTS else (x[kept], y[kept])
    mode = "lines+markers" if len(x) < 40 else "lines"
    return {"name": label(name), "x": x.round(1).tolist(), "y": [float(f"{v:.7g}") for v in y], "mode": mode, **style}


def is_validation_curve(column: str) -> bool:
    return column.startswith("val_") and "examples" not in base_name(column)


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


def _run_figures(run: RunFolder, summary: Mapping[str, Any]) -> Iterator[Figure]:
    columns = read_columns(run.metrics)
    if not len(step := columns["step"]):
        return
    charts = {"val_loss": ["train_loss"]}  # a metric shares its chart with the same on each source
    for name in filter(is_validation_curve, columns):
        charts.setdefault(base_name(name), []).append(name)
    for title, names in charts.items():
        traces = [curve(name, step, columns[name]) for name in names]
        if title == "val_loss" or any(len(trace["x"]) > 1 for trace in traces):
            yield figure("Loss" if title == "val_loss" else title, traces)
    yield figure("Learning rate", [curve("lr", step, columns["lr"])])
    yield figure("Gradient norm", [curve("grad_norm", step, columns["grad_norm"])])
    apart = max(1, min(_SPEED_STEPS, len(step) // 10))
    tokens, seconds = (np.diff(columns[name][apart - 1 :: apart], prepend=0) for name in ("tokens", "seconds"))
    yield figure("Tokens a second", [curve("tokens/s", step[apart - 1 :: apart], tokens / np.maximum(seconds, 1e-9))])
    plots = [
        (number, sample["plot"]) for number, sample in enumerate(summary.get("samples", ()), 1) if "plot" in sample
    ]
    for number, plot in [(n, plot) for n, plot in plots if any(plot["series"].values())][:_MOST_PLOTS]:
        yield marks(f"Sample {number}", plot)


def _sweep_figures(sweep: SweepFolder, space: Mapping[str, Any]) -> Iterator[Figure]:
    best = sweep.best
    furthest = sorted(sweep.trials, key=lambda trial: (trial is not best, not trial.complete))
    curves: dict[str, list[dict[str, Any]]] = {sweep.metric: [], "train_loss": []}
    for trial in sorted(furthest[:_MOST_TRIAL_CURVES], key=lambda trial: trial.number):
        log, line = read_columns(trial.folder.metrics), {"width": 4 if trial is best else 1}
        for name, traces in curves.items():
            if (values := log.get(f"rung_{name}", log.get(name))) is not None:
                traces.append(curve(f"trial {trial.number}", log["step"], values, line=line))
    yield from (figure(name, traces) for name, traces in curves.items())
    for key, span in space.items():
        kinds = {type(trial.point[key]) for trial in sweep.trials}
        scale = "log" if "loguniform" in span else "linear" if kinds <= {int, float} else "category"
        traces = []
        for name, complete, symbol in (("ran to its end", True, "circle"), ("pruned", False, "x-thin-open")):
            trials = [trial for trial in sweep.trials if trial.value is not None and trial.complete == complete]
            x = [label(shown(t.point[key]) or "null") if scale == "category" else t.point[key] for t in trials]
            style = {"mode": "markers", "marker": {"symbol": symbol, "size": 9}, "name": name}
            traces.append(
                {"x": x, "y": [t.value for t in trials], "text": [f"trial {t.number}" for t in trials], **style}
            )
        yield figure(f"{sweep.metric} by {key}", traces, key, type=scale)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.5g}"
    return f"{value:,}" if type(value) is int else shown(value)


def write_report(run: RunFolder) -> str:
    summary = run.read_summary()
    config = storage.read_bytes(run.config).decode() if storage.exists(run.config) else ""
    previews = summary.get("previews") or []
    previews = previews[:: -(len(previews) // _MOST_PREVIEWS) - 1][::-1]  # evenly spaced, up to the last
    tables = {"Samples": summary.get("samples"), "Previews": previews}
    if summary.get("sweep") and "metric" in summary:
        sweep = SweepFolder(run.location, summary["metric"], summary["mode"])
        figures = list(_sweep_figures(sweep, read_values(run.config)["sweep"]["space"]))
        tables["Trials"] = [
            {"trial": trial.number, "status": trial.status, **trial.point}
            | {name: trial.summary.get(name) for name in (*sweep.metrics, "steps", "error")}
            for trial in sweep.trials
        ]
    else:
        figures = list(_run_figures(run, summary))
    facts = flatten({key: value for key, value in summary.items() if key not in ("samples", "previews", "sweep")})
    headline = {
        key: value for key, value in facts.items() if key in ("status", "steps") or key.startswith(("val_", "best"))
    }
    title = storage.name(run.location)
    return write_page(
        run / "report.html", tables, title=title, headline=headline, figures=figures, facts=facts, config=config
    )


def write_page(location: str, tables: Mapping[str, Any], **parts: Any) -> str:
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["text"] = _text
    template = templates.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    page = template.render(
        tables={title: rows for title, rows in tables.items() if rows}, plotly=get_plotlyjs(), **parts
    )
    storage.write_bytes(location, page.encode())
    return location
