"""What `patch` did, and what the patched modules have run since."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

import torch

from rooftile.integrations.compat import _torch


class Entry(NamedTuple):
    #: A keyword of `patch`, such as "head" or "graphs"; or "layer" for the engine, or "residual" for its additions.
    part: str
    #: The module's name in the model, and its class's.
    name: str
    kind: str
    #: What the module runs, or why it does not run our op.
    note: str


class Activity:
    """What one patched module has run. A compiled graph records nothing here, since that would recompile it."""

    def __init__(self) -> None:
        self.part = "module"
        self.ops: set[str] = set()
        self.fallbacks: set[str] = set()

    def ran(self, op: str) -> None:
        if not torch.compiler.is_compiling():
            self.ops.add(op)

    def fell_back(self, reason: str, expected: bool = False) -> None:
        """Record a fallback, and warn of it once.

        One that is `expected` in ordinary use is recorded with no warning.
        """
        if expected:
            self.fallbacks.add(reason)
        elif torch.compiler.is_compiling():
            _warn(self.part, reason)
        elif reason not in self.fallbacks:
            self.fallbacks.add(reason)
            _warn(self.part, reason)


@_torch.run_while_tracing
def _warn(part: str, reason: str) -> bool:
    outcome = "padding is computed" if part == "unpad" else f"a patched {part} is not fused"
    warnings.warn(f"rooftile: {outcome}, because {reason}", stacklevel=1)
    return True


@dataclass
class Work:
    """The tokens of all the batches since `patch`, and how many of them the layers have computed."""

    tokens_given: int = 0
    tokens_computed: int = 0

    def add(self, given: int, computed: int) -> None:
        self.tokens_given += given
        self.tokens_computed += computed


@dataclass
class ChosenPlan:
    """What was chosen for the latest step. It prints as one sentence."""

    #: The count of the step's micro-batches, how many passes through the layers they took, and why they were not
    #: merged.
    micro_batches: int = 0
    passes: int = 0
    not_merged: str = ""
    #: The rows whose backward was left out, since they had no advantage.
    idle_rows: int = 0
    #: In the latest call under `checkpoint="auto"`: the layers at each level, the estimated peak, and the most allowed.
    levels: Counter[str] = field(default_factory=Counter)
    peak_bytes: int = 0
    total_bytes: int = 0
    #: How many steps have run out of memory, and have been done again.
    redone: int = 0

    def begin_step(self, unmerged: int, why: str) -> None:
        self.micro_batches, self.passes, self.not_merged, self.idle_rows = unmerged, unmerged, why, 0

    def __str__(self) -> str:
        parts = []
        if self.micro_batches > 1:
            why = f", because {self.not_merged}" if self.not_merged and self.passes == self.micro_batches else ""
            parts.append(f"{self.micro_batches} micro-batches run as {self.passes}{why}")
        if self.idle_rows:
            parts.append(f"rows with no advantage skip backward ({self.idle_rows})")
        if self.levels:
            lean = [f"{count} {_KEPT[level]}" for level, count in self.levels.items() if level != "all"]
            parts.append(f"of {self.levels.total()} layers, {', '.join(lean)}" if lean else "nothing is recomputed")
            parts.append(f"about {self.peak_bytes / 2**30:.3g} of {self.total_bytes / 2**30:.3g} GiB")
        if self.redone:
            parts.append(f"memory ran out in {self.redone} of the steps, which were done again")
        return "; ".join(parts)


_KEPT = {
    "mlp": "with cheap results recomputed",
    "layers": "recomputed but for attention",
    "inputs": "recomputed",
    "offload": "recomputed and offloaded",
}


@dataclass(frozen=True)
class PatchReport:
    """`patched` and `skipped` are what `patch` found. `ran` and `fell_back` grow as the model is called."""

    patched: tuple[Entry, ...]
    skipped: tuple[Entry, ...]
    #: Every entry that has a patch, including dormant ones, each with a record of what it has run.
    activities: InitVar[Sequence[tuple[Entry, Activity]]] = ()
    work: Work = field(default_factory=Work, compare=False)
    plan: ChosenPlan = field(default_factory=ChosenPlan, compare=False)

    def __post_init__(self, activities: Sequence[tuple[Entry, Activity]]) -> None:
        vars(self)["_activities"] = tuple(activities)

    @property
    def ran(self) -> tuple[Entry, ...]:
        """The modules that have run one of our ops. The note names it."""
        return tuple(entry._replace(note=op) for entry, activity in self._watched() for op in sorted(activity.ops))

    @property
    def fell_back(self) -> tuple[Entry, ...]:
        """The modules that have had to run the model's own code. The note says why."""
        return tuple(entry._replace(note=why) for entry, seen in self._watched() for why in sorted(seen.fallbacks))

    def _watched(self) -> list[tuple[Entry, Activity]]:
        return list(vars(self).get("_activities", ()))

    def __str__(self) -> str:
        lines = [] if self.patched else ["rooftile has nothing for this model"]
        if self.ran or self.fell_back:
            active = {entry.part for entry in (*self.ran, *self.fell_back)}
            lines += _summary("ran", self.ran) + _summary("not run", [x for x in self.patched if x.part not in active])
        else:
            lines += _summary("patched", self.patched)
        if self.work.tokens_given:
            lines.append(f"computed {self.work.tokens_computed:,} of {self.work.tokens_given:,} tokens")
        lines += [str(self.plan)] * bool(str(self.plan))
        skipped = [entry for entry in self.skipped if entry.name or entry.note != "it has none"]
        for title, entries in ("skipped", skipped), ("fell back", self.fell_back):
            for (part, kind, note), count in Counter((e.part, e.kind, e.note) for e in entries).items():
                lines.append(f"{title}: {part} in {count} x {kind}, because {note}")
        return "\n".join(lines)

    __repr__ = __str__


def _summary(title: str, entries: Sequence[Entry]) -> list[str]:
    """Put the parts on one line, each with its notes unless those only repeat its name."""
    notes: dict[str, dict[str, None]] = {}
    for entry in entries:
        notes.setdefault(entry.part, {})[entry.note] = None
    parts = [part if list(found) == [part] else f"{part} ({'; '.join(found)})" for part, found in notes.items()]
    return [f"{title}: {', '.join(parts)}"] if parts else []
