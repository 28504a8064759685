"""What the command and a run of the script tell each other, through pickles in a temporary folder."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

REQUEST_FILE = "request.pickle"
RECORD_FILE = "record.pickle"


class ScriptRequest(NamedTuple):
    script: str
    arguments: list[str]
    steps: int
    seed: int
    #: The callback's keywords, or None for the plain run.
    options: dict[str, Any] | None


class RecordedStep(NamedTuple):
    """One step of the optimiser, over all its micro-batches."""

    loss: float
    seconds: float
    tokens: int
    #: A sum over the step's token ids. It does not depend on how they are split into rows and micro-batches.
    checksum: int
    #: Whether random numbers were drawn while the loss was computed, as dropout does.
    random: bool


@dataclass
class Record:
    steps: list[RecordedStep] = field(default_factory=list)
    #: The trainer, the model, the device and the precision, under the names that the JSON file gives them.
    job: dict[str, Any] = field(default_factory=dict)
    on_cpu: bool = True
    peak_bytes: int = 0
    #: How many steps share one round of sampling, whose time falls on the first of them.
    steps_per_round: int = 1
    notes: list[str] = field(default_factory=list)
    #: Why the run gave no result, as the end of a sentence about the script.
    failure: str | None = None
