"""How the runs compare: as a table, a JSON file and a plot."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.bench.training import Training

_FORMAT_VERSION = 1
_ON_CPU = "This ran on a CPU, so it shows whether the losses match, and says nothing about speed on a GPU."


def default_tolerance(dtype: str, fp8: bool) -> float:
    """Return the largest gap allowed between two losses, as a share of the plain loss or of 1, whichever is larger."""
    return 3e-2 if fp8 else 1e-2 if dtype in ("bfloat16", "float16") else 1e-3


class Parting(NamedTuple):
    """The first step at which two correct runs may have different losses, counted from 1, and the reason."""

    step: int
    reason: str


@dataclass(frozen=True)
class Comparison:
    #: What was trained, on what and where.
    job: dict[str, Any]
    #: "plain", "rooftile" and any peers, in that order.
    runs: dict[str, Training]
    tolerance: float
    on_cpu: bool
    divergence: Parting | None = None

    def _losses(self, name: str) -> Tensor:
        return torch.tensor(self.runs[name].losses, dtype=torch.float64)

    @property
    def gaps(self) -> Tensor:
        return (self._losses("plain") - self._losses("rooftile")).abs()

    @property
    def _relative_gaps(self) -> Tensor:
        """Each gap as a share of the plain loss or of 1, whichever is larger."""
        return self.gaps / self._losses("plain").abs().clamp_min(1)

    @property
    def relative_gap(self) -> float:
        return self._relative_gaps.max().item()

    @property
    def match(self) -> bool:
        # A NaN compares false, and so counts as a mismatch.
        return self.relative_gap <= self.tolerance

    @property
    def inconclusive(self) -> str | None:
        """The reason why a mismatch shows no fault, or None. A loss that is not finite is always a fault."""
        if self.match or not self.divergence or not self.gaps.isfinite().all():
            return None
        step, reason = self.divergence
        return f"From step {step}, {reason}." if (self._relative_gaps[: step - 1] <= self.tolerance).all() else None

    @property
    def status(self) -> int:
        return 0 if self.match or self.inconclusive else 1

    def show(self, console: Any) -> None:
        from rich.table import Column, Table

        gaps, (plain, fused, *peers) = self.gaps, self.runs.values()
        titles = "step", "plain", "rooftile", "gap", *list(self.runs)[2:]
        table = Table(*(Column(title, justify="right") for title in titles), "", box=None)
        sizes = self._losses("rooftile").abs()
        bars = (30 * sizes / sizes.max()).nan_to_num().round().int()
        for step in torch.linspace(0, len(gaps) - 1, min(len(gaps), 20)).round().int().tolist():
            cells = f"{plain.losses[step]:.5f}", f"{fused.losses[step]:.5f}", f"{gaps[step]:.1e}"
            table.add_row(str(step + 1), *cells, *(f"{run.losses[step]:.5f}" for run in peers), "#" * int(bars[step]))
        table.add_row()
        for title, values in self._figures().items():
            figures = [f"{value:.0f}" for value in values]
            table.add_row(title, *figures[:2], f"{values[1] / values[0]:.2f}x" if values[0] else "", *figures[2:])
        console.print(table)
        verdict = "The losses match" if self.match else "No verdict" if self.inconclusive else "THE LOSSES PART"
        console.print(
            f"{verdict}: largest gap {gaps.max():.1e}, relative {self.relative_gap:.1e}, allowed {self.tolerance:g}"
        )
        if self.inconclusive:
            console.print(f"The losses may differ with no fault in either run. {self.inconclusive}")
        if self.on_cpu:
            console.print(_ON_CPU)

    def _figures(self) -> dict[str, list[float]]:
        return {
            "tokens/s": [run.tokens_per_s for run in self.runs.values()],
            "peak MiB": [run.peak_bytes / 2**20 for run in self.runs.values()],
        }

    def save(self, path: Path) -> None:
        runs = {name: run._asdict() | {"losses": list(map(_finite, run.losses))} for name, run in self.runs.items()}
        verdict = {"match": self.match, "relative_gap": _finite(self.relative_gap), "tolerance": self.tolerance}
        verdict_and_runs = {**verdict, "inconclusive": self.inconclusive, "runs": runs}
        path.write_text(json.dumps({"format_version": _FORMAT_VERSION, "job": self.job, **verdict_and_runs}, indent=1))

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        from rooftile.bench.plots import OURS, PEER

        figure = Figure(figsize=(12, 4), layout="constrained")
        figure.suptitle(f"{self.job['model']} on {self.job['device']}" + f"\n{_ON_CPU}" * self.on_cpu, parse_math=False)
        curves, *panels = figure.subplots(1, 3, width_ratios=[2, 1, 1])
        for name, run in self.runs.items():
            # The curves lie on one another, so the plain one is drawn wide.
            style: Any = {"plain": {"color": PEER, "linewidth": 5}, "rooftile": {"color": OURS}}.get(name, {"ls": ":"})
            curves.plot(range(1, len(run.losses) + 1), run.losses, label=name, **style)
        curves.set(xlabel="step", title="loss")
        curves.locator_params("x", integer=True)
        curves.legend()
        for axes, (title, values) in zip(panels, self._figures().items(), strict=True):
            bars = axes.bar(list(self.runs), values, color=[OURS if x == "rooftile" else PEER for x in self.runs])
            axes.bar_label(bars, fmt="%.0f")
            axes.set(title=title, yticks=[])
        figure.savefig(path, dpi=120)


def _finite(value: float) -> float | None:
    """Replace NaN and infinity, which JSON lacks, with None."""
    return value if math.isfinite(value) else None
