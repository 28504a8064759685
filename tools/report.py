"""Write docs/performance.md and its plots from the result files."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rooftile.bench import results
from rooftile.bench.plots import OURS, PEER
from rooftile.bench.steps.jobs import JOBS, Shape
from rooftile.bench.steps.kernels import KINDS
from rooftile.bench.trainers import jobs as trainer_jobs
from rooftile.bench.trainers import results as trainer_results

ROOT = Path(__file__).parents[1]
RESULT = ROOT / "benchmarks/results/h200.json"
STEPS = ROOT / "benchmarks/results/h200-steps.json"
TRAINERS = ROOT / "benchmarks/results/h200-trainers.json"
LIGER = "#3f5f7f"
TRITON, CUTILE = "rooftile-triton", "rooftile-cutile"
# Each column shows the fastest of the providers whose names have these prefixes.
COLUMNS = {"Eager": ("torch-eager",), "Compiled": ("torch-compile",), "Liger": ("liger",)}
STEP_COLUMNS = COLUMNS | {"torchao": ("torchao",)}
TRAINER_NAMES = {
    "rooftile": "rooftile",
    "plain": "plain TRL",
    "compile": "torch.compile",
    "liger": "Liger",
    "unsloth": "Unsloth",
}
# Under a floor this low, the launches themselves set the time.
LAUNCH_MS = 0.01
# A peer counts as winning only if it is ahead by more than these factors.
TIME_MARGIN, MEMORY_MARGIN = 1.03, 1.10


def timings(run):
    """Return the timings by case and provider: of forward and backward, or of forward if there is no gradient."""
    found = defaultdict(dict)
    for row in run.measurements:
        if row.status == "ok":
            found[row.case.title.replace(f" {row.case.dtype}", "")][row.provider] = row.forward_backward or row.forward
    return {case: times for case, times in found.items() if TRITON in times}


def peers(times):
    return {name: t for name, t in times.items() if not name.startswith("rooftile")}


def least(times, field="ms", prefixes=("",)):
    names = [name for name in times if name.startswith(prefixes)]
    return min(names, key=lambda name: getattr(times[name], field), default=None)


def cell(t):
    return "" if t is None else f"{t.ms:#.3g}".rstrip(".") + f" ({t.peak_mib:.0f})"


def label(case):
    op, shape, *variant = case.split()
    return ", ".join([f"`{op}` {shape.replace('x', ' × ')}", *variant])  # noqa: RUF001


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def every_case(found):
    named = tuple(prefix for prefixes in COLUMNS.values() for prefix in prefixes)
    for case, times in found.items():
        others = {name: t for name, t in peers(times).items() if not name.startswith(named)}
        columns = [cell(times.get(least(times, prefixes=prefixes))) for prefixes in COLUMNS.values()]
        columns.append("; ".join(f"{name} {cell(t)}" for name, t in others.items()))
        for name, t in times.items():
            if name.startswith(TRITON):
                mode = name.removeprefix(TRITON)
                ours = cell(t), f"{t.ratio:.2f}" * (t.floor_ms > LAUNCH_MS), cell(times.get(CUTILE + mode))
                yield [f"… {mode[1:]}", *ours, *[""] * len(columns)] if mode else [label(case), *ours, *columns]


def wins(found, field, margin):
    """Yield the cases where a peer beats our default in time, or our leanest mode in memory (peers overwrite too)."""
    for case, times in found.items():
        ours, theirs = TRITON if field == "ms" else least(times, field, (TRITON,)), least(peers(times), field)
        if theirs and getattr(times[ours], field) > margin * getattr(times[theirs], field) + (field == "peak_mib"):
            yield [label(case), cell(times[ours]), theirs, cell(times[theirs])]


def host_bound(found):
    for case, times in found.items():
        if times[TRITON].floor_ms < 0.1 and times[TRITON].host_ms > times[TRITON].ms:
            columns = [times[TRITON], *(times.get(least(times, "host_ms", p)) for p in COLUMNS.values())]
            yield [label(case), *(f"{t.host_ms:#.2g}" if t else "" for t in columns)]


def unmeasured(run):
    """List each provider's ops that have a case with no figure: first those that did not run, then the wrong ones."""
    ops = defaultdict(lambda: ({}, {}))
    for row in run.measurements:
        if row.status != "ok" and not (row.provider.startswith(CUTILE) and row.status == "unavailable"):
            ops[row.provider][row.status == "wrong"][f"`{row.case.op}`"] = None
    return [[provider, *(", ".join(names) for names in both)] for provider, both in sorted(ops.items())]


def versions(run):
    return ", ".join(f"{name} {version}" for name, version in run.versions.items())


def jobs(steps):
    """Yield each job that rooftile ran, with our measurement and the peers' successful ones by name."""
    by_case = results.by_case([steps])
    for case in sorted(by_case, key=lambda case: list(JOBS).index(case.variant)):
        found = {row.provider: row for _, row in by_case[case] if row.status == "ok"}
        if ours := next((row for name, row in found.items() if name.startswith("rooftile")), None):
            yield case, ours, peers(found)


def fastest_by_column(others):
    """Return each column's fastest measurement of a step, or None."""
    times = {name: row.forward_backward for name, row in others.items()}
    return {column: others.get(least(times, prefixes=prefixes)) for column, prefixes in STEP_COLUMNS.items()}


def step_times(steps):
    def figures(row):
        mark = row.provider.removeprefix("torch-compile").replace("-", " ") * row.provider.startswith("torch-compile")
        return f"{row.forward_backward.ms:.0f} ({row.forward_backward.peak_mib / 1024:.1f}){mark}"

    for case, ours, others in jobs(steps):
        shape, model = Shape(*case.shape), JOBS[case.variant].architecture
        cut = f" cut to {shape.layers} layers" * (shape.layers < model.layers)
        columns = fastest_by_column(others).values()
        best = min(others.values(), key=lambda row: row.forward_backward.ms, default=None)
        yield [
            case.variant,
            f"{model.name}{cut}, {shape.rows} \N{MULTIPLICATION SIGN} {shape.length}",
            *(figures(row) if row else "" for row in [ours, *columns]),
            f"{best.forward_backward.ms / ours.forward_backward.ms:.2f}" if best else "",
            *([] if steps.tag else ["; ".join(f"{row.step.first_ms / 1e3:.1f}" for row in (ours, best) if row)]),
        ]


def step_kernels(steps):
    for case, ours, _ in jobs(steps):
        found = [ours.step.kernels.get(kind) for kind in KINDS]
        yield [case.variant, *(f"{t.ms:.1f} ({t.launches})" if t else "" for t in found)]


def step_section(steps):
    header = ["Job", "Shape", "rooftile", *STEP_COLUMNS, "Best peer / ours"]
    header += [] if steps.tag else ["First step, s: ours; the best peer's"]
    first = "" if steps.tag else " A first step found its kernels in the caches on disk, and takes longer without them."
    missing = [
        f"- {row.case.variant}, {row.provider}: {row.status} ({row.reason[:90]})\n"
        for row in steps.measurements
        if row.status != "ok"
    ]
    recompiles = "".join(
        f"\nIn {row.case.variant}, {row.provider} {results.recompiled(row.step.recompiled_ms)}.\n"
        for row in steps.measurements
        if row.step and row.step.recompiled_ms
    )
    not_measured = "\nThese were not measured:\n\n" + "".join(missing) if missing else ""
    return f"""## Training steps

These figures are from an {steps.device} on {steps.date[:10]}, saved in
[{STEPS.name}](../{STEPS.relative_to(ROOT)}).
[The benchmark](benchmark.md#training-steps) describes the jobs. The versions were:
{versions(steps)}.

Milliseconds a step, with peak GiB in brackets. The compiled column is the fastest of those timed: the default,
FlexAttention ("flex") and CUDA graphs ("graphs"). A peer with no figure was not timed.{first}

{table(header, step_times(steps))}

![Time and memory of a training step by job, for rooftile and its peers](plots/steps.png)

Where rooftile's GPU time goes, in milliseconds, with the count of launches in brackets:

{table(["Job", *KINDS], step_kernels(steps))}
{recompiles}{not_measured}
"""


def trainer_table(run, figure, labelled=False):
    """Tabulate `figure(row)`, with a line for each job and a column for each provider or each labelled setting."""
    providers = list(dict.fromkeys(row.provider for row in run.rows if ("@" in row.provider) == labelled))
    lines = []
    for job, rows in run.by_job().items():
        figures = {row.provider: figure(row) for row in rows if not run.problem(row)}
        lines.append([job, *(figures.get(provider, "") for provider in providers)])
    return ["Job", *providers], lines


def time_and_peak(row):
    return f"{row.ms:.0f}" + ("" if row.peak_mib is None else f" ({row.peak_mib / 1024:.1f})")


def trainer_times(run):
    header, lines = trainer_table(run, time_and_peak)
    for line, rows in zip(lines, run.by_job().values(), strict=True):
        timed = {row.provider: row for row in rows if not run.problem(row)}
        ours = timed.get(trainer_jobs.OURS)
        ratios = [row.time_over(ours) for row in timed.values() if ours and row.key.kind != trainer_jobs.OURS]
        line.append(f"{min(ratios):.2f}" if ratios else "")
    return table([*header, "Best peer / ours"], lines)


def trainer_versions(run):
    """List the versions that most rows had, and then the others."""
    counts = Counter(pair for row in run.rows for pair in row.versions.items())
    usual = {}
    for (name, version), _ in counts.most_common():
        usual.setdefault(name, version)
    others = ", ".join(f"{name} {version}" for name, version in counts if usual[name] != version)
    return ", ".join(map(" ".join, usual.items())) + f". Some rows needed {others}" * bool(others)


def trainer_section(run):
    def busy_and_first(row):
        busy = "" if row.busy is None else f"{row.busy:.0%}; "
        return f"{busy}{row.first_step.seconds:.0f} s" + "†" * row.first_step.beside_others

    beside = any(row.first_step and row.first_step.beside_others for row in run.rows)
    footnote = (
        "\n† Other processes were warming up meanwhile, on the same cores and caches, so this is only a rough guide.\n"
    )
    notes = "".join(
        f"- {row.job}, {row.provider}: {note[:160]}\n"
        for row in run.rows
        if (note := run.problem(row) or "; ".join(run.caveats(row)))
    )
    notes = notes and f"\nThese rows have no figure, or need a note:\n\n{notes}"
    plans = [[row.job, row.plan] for row in run.rows if row.provider == trainer_jobs.OURS and row.plan]
    return f"""## Trainers

These figures are from an {run.device} on {run.date[:10]}, saved in
[{TRAINERS.name}](../{TRAINERS.relative_to(ROOT)}).
[The benchmark](benchmark.md#trainers) describes the jobs. The versions were:
{trainer_versions(run)}.

Milliseconds an optimiser step through TRL, with peak GiB in brackets. The ratio compares the same batches.
A peer with no figure was not timed.

{trainer_times(run)}

![Time and memory of an optimiser step by job, for rooftile and its peers](plots/trainers.png)

{table(["Job", "What rooftile chose"], plans)}

The same figures with a `memory_limit`, and for the last release. At `peak` the limit is the plain trainer's own
peak, or for `grpo` Unsloth's. At `lean` it is so low that the leanest plan runs.

{table(*trainer_table(run, time_and_peak, labelled=True))}

The share of a step in which the GPU is busy, and the time to the end of the first step:

{table(*trainer_table(run, busy_and_first))}
{footnote * beside}{notes}
"""


def page(run, steps):
    trainers = trainer_section(trainer_results.load(TRAINERS)) if TRAINERS.exists() else ""
    found, header = timings(run), ["Case", "rooftile", "Peer", "Its figures"]
    ceilings = f"{run.bytes_per_s / 1e12:.2f} TB/s and {run.flops_per_s / 1e12:.0f} TFLOP/s"
    return f"""# Performance

<!-- tools/report.py writes this page. -->
[The benchmark](benchmark.md) gives the method and each shape's meaning, and `make bench` repeats it.

{trainers}{step_section(steps)}## Every case

These figures are from an {run.device} on {run.date[:10]}, saved in [{RESULT.name}](../{RESULT.relative_to(ROOT)}).
The floors come from that run's ceilings, {ceilings}. Matmuls run at the card's power limit,
where times move by about 3% with its temperature. The versions were:
{versions(run)}.

![Each case's time over its floor, for rooftile and its peers](plots/time.png)

Milliseconds, with peak MiB in brackets, for forward and backward in bf16. `amax` and `quantize_fp8` have no backward.
Liger's column is the fastest of its Triton and cuTile forms, several of which work in place. A row that begins with …
is the case above it, with that option of ours.

{table(["Case", "rooftile", "Time / floor", "On cuTile", *COLUMNS, "Others"], every_case(found))}

## Where a peer wins

By over {TIME_MARGIN - 1:.0%} in time. [The benchmark](benchmark.md#reading-the-figures) gives the causes.

{table(header, wins(found, "ms", TIME_MARGIN))}

By over {MEMORY_MARGIN - 1:.0%} in memory. A fused head's `max_workspace_bytes` trades time for memory too.

{table(header, wins(found, "peak_mib", MEMORY_MARGIN))}

Small problems are bound by the host, whose time the tables above leave out unless the op waits for the device.
These are the host's milliseconds:

{table(["Case", "rooftile", *COLUMNS], host_bound(found))}

## Not measured

These have no figure for some cases. The result file gives each reason.

{table(["Provider", "Not installed, or cannot run the case", "Outside the bound on error"], unmeasured(run))}
"""


class Bar(NamedTuple):
    ms: float
    peak_mib: float
    on_another_host: bool = False


def trainer_plot(run):
    found = {}
    for job, rows in run.by_job().items():
        timed, ours = {x.provider: x for x in rows if not run.problem(x)}, run.finished(job, trainer_jobs.OURS)
        found[f"{job}\n{trainer_jobs.JOBS[job].model_name}"] = {
            name: Bar(row.ms, row.peak_mib, row.host != ours.host)
            for provider, name in TRAINER_NAMES.items()
            if (row := timed.get(provider))
        }
    return bar_plot(found, TRAINER_NAMES.values(), "an optimiser step")


def step_plot(steps):
    """Plot our step beside each column's fastest peer, for each job that has a peer."""
    found = {}
    for case, ours, others in jobs(steps):
        rows = {"rooftile": ours} | fastest_by_column(others) if others else {}
        bars = {name: Bar(x.forward_backward.ms, x.forward_backward.peak_mib) for name, x in rows.items() if x}
        found |= {f"{case.variant}\n{JOBS[case.variant].architecture.name}": bars} if bars else {}
    return bar_plot(found, ["rooftile", *STEP_COLUMNS], "a training step")


def bar_plot(found, names, what):
    """Draw each job's bars in time and in memory. A time from another host than rooftile's is hatched."""
    colors = dict(zip(names, (OURS, "#d5dae0", PEER, LIGER, "#6f9f7f"), strict=True))
    rows = [(job, name) for job, bars in found.items() for name in (*bars, None)]
    figure = Figure(figsize=(9, 1.1 + 0.16 * len(rows)), layout="constrained")
    panels = zip(figure.subplots(1, 2, sharey=True), ("ms", "peak_mib"), (1, 1024), ("ms", "peak GiB"), strict=True)
    for axes, field, unit, title in panels:
        for name, color in colors.items():
            bars = {rows.index((job, name)): bars[name] for job, bars in found.items() if name in bars}
            widths = [getattr(bar, field) / unit for bar in bars.values()]
            hatches = ["////" * (bar.on_another_host and field == "ms") for bar in bars.values()]
            drawn = axes.barh(list(bars), widths, 0.9, color=color, hatch=hatches, edgecolor="white", linewidth=0)
            axes.bar_label(drawn, fmt="%.0f" if unit == 1 else "%.1f", padding=3, fontsize=7)
        axes.set(xlabel=f"{title} for {what}; less is better", ylim=(len(rows) - 1, -1))
        middles = [rows.index((job, "rooftile")) + (len(bars) - 1) / 2 for job, bars in found.items()]
        axes.set_yticks(middles, list(found), fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    keys = [Patch(color=color, label=name) for name, color in colors.items()]
    if any(bar.on_another_host for bars in found.values() for bar in bars.values()):
        keys.append(Patch(facecolor=PEER, edgecolor="white", hatch="////", label="on another host"))
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False, columnspacing=1.2)
    return figure


def all_cases(run):
    found = {case: times for case, times in timings(run).items() if times[TRITON].floor_ms > LAUNCH_MS}
    figure = Figure(figsize=(9, 1 + 0.22 * len(found)), layout="constrained")
    axes = figure.subplots()
    for name, color, marker, prefixes in (
        ("eager", PEER, "x", COLUMNS["Eager"]),
        ("compiled", PEER, "s", COLUMNS["Compiled"]),
        ("Liger", LIGER, "D", COLUMNS["Liger"]),
        ("others", LIGER, "1", ("cudnn", "cut-", "flex-", "trl", "transformer-")),
        ("rooftile on cuTile", OURS, "+", (CUTILE,)),
        ("rooftile", OURS, "o", (TRITON,)),
    ):
        times = [t.get(prefixes[0] if color == OURS else least(t, "ms", prefixes)) for t in found.values()]
        points = [(min(t.ratio, 16), i) for i, t in enumerate(times) if t]
        axes.scatter(*zip(*points, strict=True), s=20, color=color, marker=marker, label=name, zorder=2)
    axes.set(xscale="log", xlim=(0.85, 17), ylim=(len(found) - 0.5, -0.5))
    axes.set_xticks([1, 1.5, 2, 3, 4, 8, 16], ["1", "1.5", "2", "3", "4", "8", "≥ 16"])
    axes.minorticks_off()
    axes.grid(axis="y", color="#eeeeee")
    return finish(figure, axes, list(found), run)


def finish(figure, axes, labels, run):
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.axvline(1, color="#777777", linestyle="--", linewidth=1, zorder=0)
    axes.set_xlabel(
        f"time / the hardware's floor; less is better (forward and backward, bf16, {run.device})", fontsize=9
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=6, frameon=False, fontsize=9)
    return figure


if __name__ == "__main__":
    measured, steps = results.load(RESULT), results.load(STEPS)
    (ROOT / "docs/performance.md").write_text(page(measured, steps))
    (ROOT / "docs/plots").mkdir(exist_ok=True)
    trainer_plot(trainer_results.load(TRAINERS)).savefig(ROOT / "docs/plots/trainers.png", dpi=110)
    step_plot(steps).savefig(ROOT / "docs/plots/steps.png", dpi=110)
    all_cases(measured).savefig(ROOT / "docs/plots/time.png", dpi=100)
