"""Results as tables in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from rooftile.bench.results import Measurement, Run, StepDetails, Timing, by_case, recompiled
from rooftile.bench.steps.kernels import KINDS


def print_runs(runs: list[Run]) -> None:
    console = Console(markup=False, highlight=False)
    for run in runs:
        ceilings = f"copy {run.bytes_per_s / 1e9:.0f} GB/s, matmul {run.flops_per_s / 1e12:.3g} TFLOP/s"
        console.print(f"{run.tag or run.date}: {run.device}, {ceilings}", soft_wrap=True)
    for case, rows in by_case(runs).items():
        console.print(f"\n{case.title}", style="bold")
        for table in _tables(rows):
            if table.rows:
                console.print(table)
        for name, row in rows:
            if row.status != "ok":
                console.print(f" {name}: {row.status} ({row.reason})", style="dim", soft_wrap=True)
            elif row.step and row.step.recompiled_ms:
                console.print(f" {name}: {recompiled(row.step.recompiled_ms)}", style="dim", soft_wrap=True)


def _tables(rows: list[tuple[str, Measurement]]) -> list[Table]:
    times = new_table("provider", "fwd ms", "/floor", "MiB", "f+b ms", "/floor", "MiB", "host ms")
    steps = new_table("provider", "step ms", "/floor", "GiB", "host ms", "first step s")
    kernels = new_table("GPU ms/launches", *KINDS)
    for name, row in rows:
        style = "bold" if name.startswith("rooftile") else None
        if row.step and (whole := row.forward_backward):
            cells = f"{whole.ms:.1f}", f"{whole.ratio:.2f}", f"{whole.peak_mib / 1024:.3g}", f"{whole.host_ms:.1f}"
            steps.add_row(name, *cells, f"{row.step.first_ms / 1e3:.2f}", style=style)
            if row.step.kernels:
                kernels.add_row(name, *_kernel_cells(row.step), style=style)
        if (last := row.forward_backward or row.forward) and (row.forward or not row.step):
            passes = *_timing_cells(row.forward), *_timing_cells(row.forward_backward)
            times.add_row(name, *passes, f"{last.host_ms:.2f}", style=style)
    return [times, steps, kernels]


def new_table(first: str, *headers: str) -> Table:
    columns = Column(first, overflow="fold"), *(Column(header, justify="right") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))


def _timing_cells(timing: Timing | None) -> list[str]:
    return [f"{timing.ms:.3f}", f"{timing.ratio:.2f}", f"{timing.peak_mib:.0f}"] if timing else [""] * 3


def _kernel_cells(step: StepDetails) -> list[str]:
    return [f"{time.ms:.0f}/{time.launches}" if (time := step.kernels.get(kind)) else "" for kind in KINDS]
