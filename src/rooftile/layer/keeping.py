"""Running a layer at a checkpointing level, which says what it keeps for backward and what it recomputes."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from rooftile.checkpointing.cheap import CheapResults
from rooftile.checkpointing.held import Held, Hold
from rooftile.checkpointing.offload import Offloader
from rooftile.checkpointing.replay import Replay

#: "all" recomputes nothing, and "inputs" is what transformers' own checkpointing asks for. `patch` takes the others.
Level = Literal["all", "mlp", "inputs", "layers", "offload"]


class Outcome(NamedTuple):
    output: Any
    #: Notes for the report: what was done to save memory or time, and why anything could not be.
    measures: frozenset[str] = frozenset()
    shortfalls: frozenset[str] = frozenset()


def run_keeping(
    level: Level | None,
    layer: Callable[..., Any],
    hidden: Tensor,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    offloader: Offloader | None = None,
    hold: Hold = Held,
) -> Outcome:
    """Call `layer(hidden, *args, **kwargs)` at this level. Each tensor that is kept outside autograd goes to `hold`."""
    if level is None:
        return Outcome(layer(hidden, *args, **kwargs or {}))
    if level == "all":
        return Outcome(layer(hidden, *args, **kwargs or {}), frozenset(["keeps all"]))
    if level == "mlp":
        with (results := CheapResults(hold)).dropped():
            output = layer(hidden, *args, **kwargs or {})
        if results.any_dropped or not hidden.requires_grad:
            return Outcome(output, frozenset([level] * results.any_dropped))
        return Outcome(output, shortfalls=frozenset(["its layers save nothing that our kernels could recompute"]))
    replay = Replay(layer, (offloader or Offloader()) if level == "offload" else None, level == "inputs", hold)
    output = replay(hidden, *args, **kwargs or {})
    return Outcome(output, frozenset([level, *replay.measures]), frozenset(replay.shortfalls))
