"""A figure per op: for each case, every provider's time against the floor, and its memory."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rooftile.bench.results import Run, Timing, by_case

OURS, PEER = "#c2491d", "#9aa5b1"
_Bars = list[tuple[str, Timing]]


# Without this, a tag with dollar signs would be read as a formula.
@rc_context({"text.parse_math": False})
def plot(runs: list[Run], stem: Path) -> list[Path]:
    """Write `stem-OP.png` for each op that has a timing."""
    ops: dict[str, list[tuple[str, _Bars, _Bars]]] = {}
    for case, rows in by_case(runs).items():
        forward = [(name, row.forward) for name, row in rows if row.forward]
        both = [(name, row.forward_backward) for name, row in rows if row.forward_backward]
        if forward or both:
            ops.setdefault(case.op, []).append((case.title, forward, both))
    paths = []
    for op, cases in ops.items():
        heights = [0.9 + 0.22 * len(both or forward) for _, forward, both in cases]
        figure = Figure(figsize=(12, 0.4 + sum(heights)), layout="constrained")
        figure.suptitle(f"{', '.join(sorted({run.device for run in runs}))}; the dashed line is the floor")
        panels = figure.subfigures(len(cases), 1, squeeze=False, height_ratios=heights)[:, 0]
        for panel, (title, forward, both) in zip(panels, cases, strict=True):
            panel.suptitle(title, fontweight="bold", fontsize=10)
            whole = "forward + backward" if both else "forward"
            columns = [(f"{whole}, ms", both or forward, "ms"), (f"{whole}, peak MiB", both or forward, "peak_mib")]
            columns += [("forward, ms", forward, "ms")] if both and forward else []
            row_of_axes = panel.subplots(1, len(columns), sharey=True)
            for axes, column in zip(row_of_axes, columns, strict=True):
                _bars(axes, *column)
            row_of_axes[0].invert_yaxis()
        paths.append(stem.with_name(f"{stem.name}-{op}.png"))
        figure.savefig(paths[-1], dpi=100)
    return paths


def _bars(axes: Axes, title: str, bars: _Bars, field: str) -> None:
    colors = [OURS if name.startswith("rooftile") else PEER for name, _ in bars]
    drawn = axes.barh(range(len(bars)), [getattr(t, field) for _, t in bars], color=colors)
    axes.bar_label(drawn, fmt="{:.3g}" if field == "ms" else "{:.0f}", padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), [name for name, _ in bars], fontsize=9)
    if field == "ms":
        axes.axvline(bars[0][1].floor_ms, color="black", linestyle="--", linewidth=1)
    axes.set_title(title, fontsize=9)
    axes.set_xticks([])
    axes.margins(x=0.15)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
