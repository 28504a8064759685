"""One kernel reads the logits for the loss, and one rebuilds their gradient."""

from torch import Tensor

from rooftile.ops.cross_entropy.plans import CrossEntropyTiles
from rooftile.ops.cross_entropy.rows import LossRows, LossTargets, Slopes, check_labels
from rooftile.runtime import layout, tiling
from rooftile.runtime.launch import Launcher


def forward(launcher: Launcher[CrossEntropyTiles], out: LossRows, logits: Tensor, targets: LossTargets) -> None:
    rows, width, asserts = targets.labels.shape[0], logits.shape[-1], launcher.profile.asserts
    check_labels(targets, width, asserts)
    plan = tiling.per_row(launcher.profile, launcher.tiles.scan, rows, width)
    args = *_inputs(logits, targets), out.losses, out.stats, out.predictions, out.entropies
    adjacent, ragged = logits.stride(-1) == 1, layout.is_ragged(logits)
    launcher.launch(launcher.kernels._forward, plan, *args, ADJACENT=adjacent, RAGGED=ragged, asserts=asserts)


def backward(
    launcher: Launcher[CrossEntropyTiles],
    out: Tensor,
    logits: Tensor,
    targets: LossTargets,
    stats: Tensor,
    slopes: Slopes,
) -> None:
    """Write the logits' gradient to `out`, which may be the logits themselves."""
    rows, width = targets.labels.shape[0], logits.shape[-1]
    _, block, warps, *_ = tiling.per_row(launcher.profile, launcher.tiles.stream, rows, width)
    plan = tiling.Plan(min(rows * tiling.ceil_div(width, block), launcher.profile.max_programs), block, warps)
    args = *_inputs(logits, targets), stats, *slopes, *map(layout.step, slopes[:2]), out, layout.rows_of(out).stride
    sharded, in_step, ragged = bool(targets.options.group), layout.in_step(logits, out), layout.is_ragged(out)
    launcher.launch(launcher.kernels._backward, plan, *args, SHARDED=sharded, IN_STEP=in_step, RAGGED=ragged)


def _inputs(logits: Tensor, targets: LossTargets) -> tuple[object, ...]:
    return logits, *layout.rows_of(logits), *scoring(logits, targets)


def scoring(logits: Tensor, targets: LossTargets) -> tuple[object, ...]:
    """Return the arguments that the kernels share. An unused option is passed as None, which compiles its code away."""
    labels, weight, options = targets
    mean_weight = weight.mean() if weight is not None and options.label_smoothing else None
    logit_scale = None if options.logit_scale == 1 else options.logit_scale
    scalars = options.ignore_index, options.label_smoothing or None, logit_scale, options.softcap
    return labels.shape[0], logits.shape[-1], labels, weight, mean_weight, *scalars
