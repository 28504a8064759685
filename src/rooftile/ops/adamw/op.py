"""Sorts a step's tensors into batches. The kernels update those that are dense in memory, and PyTorch the others."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.adamw import launches
from rooftile.ops.adamw import torch as in_pytorch
from rooftile.ops.adamw.launches import Kind, Listed
from rooftile.ops.adamw.operands import GROUP, GradientScaling, ParameterTensors, StepSettings
from rooftile.ops.adamw.table import Tables
from rooftile.runtime.tiling import ceil_div

_Row = tuple[int, ...]
_PLAIN = torch.nn.Parameter, Tensor


class TensorBatch:
    """Tensors on one device that have the same settings."""

    def __init__(
        self,
        tensors: Sequence[ParameterTensors],
        listed: list[Listed],
        others: Sequence[ParameterTensors],
        settings: StepSettings,
    ) -> None:
        # Keep the tensors alive: a table holds only addresses, and some tensors may exist for this step alone.
        self._tensors, self._listed, self._others, self._device = tensors, listed, others, tensors[0].weight.device
        self._settings = (
            settings._replace(lr=lr.to(self._device)) if isinstance(lr := settings.lr, Tensor) else settings
        )

    def sums_of_squares(self) -> list[Tensor]:
        """Return partial sums that add up to the sum of the squared gradients."""
        parts = [launches.sum_of_squares(dispatch.ADAMW.launcher("triton", self._device), x) for x in self._listed]
        return parts + ([in_pytorch.sum_of_squares(self._others)] if self._others else [])

    def update(self, scaling: GradientScaling) -> None:
        scaling = scaling.to(self._device)
        for listed in self._listed:
            launches.update(dispatch.ADAMW.launcher("triton", self._device), listed, self._settings, scaling)
        for operands in self._others:
            in_pytorch.update(operands, self._settings, scaling)


class Batcher:
    """Builds batches, and remembers between steps which tensors it has checked and which tables are on the device."""

    def __init__(self) -> None:
        self._tables, self._checked = Tables(), dict[int, tuple[object, ...]]()

    def begin_step(self) -> None:
        self._tables.begin_step()

    def batch(self, tensors: Sequence[ParameterTensors], settings: StepSettings) -> TensorBatch:
        """Build a batch from parameters whose weights all have the same device and dtype."""
        like, rows, others = tensors[0].weight, defaultdict[Kind, list[_Row]](list), list[ParameterTensors]()
        if dispatch.select("adamw", like) == "torch":
            return TensorBatch(tensors, [], tensors, settings)
        for x in tensors:
            row = *[0 if y is None else y.data_ptr() for y in x[:-1]], x.number, x.weight.numel()
            if not self._is_dense(x, row):
                others.append(x)
                continue
            aligned = not (row[0] | row[1] | row[3] | row[4] | row[7] | row[9]) % 16
            has_scales, has_compensation = x.first_scales is not None, x.compensation is not None
            rows[Kind(like.dtype, x.grad.dtype, has_scales, has_compensation, aligned)].append(row)
        return TensorBatch(tensors, [self._listed(*x, like.device) for x in rows.items()], others, settings)

    def _is_dense(self, x: ParameterTensors, row: _Row) -> bool:
        """Whether the kernels can update this parameter through raw addresses.

        A kernel cannot check an address, and user code may have moved or replaced any of the state.
        """
        if type(x.weight) not in _PLAIN or x.grad.dtype == torch.float64 or not _lies_as_weight(x.grad, x):
            return False
        if self._checked.get(x.number) == (state := (x.weight.dtype, x.weight.stride(), row[0], *row[2:])):
            return True
        size, groups = row[-1], ceil_div(row[-1], GROUP)
        moments = (x.weight.dtype,) * 2 if x.first_scales is None else (torch.int8, torch.uint8)
        dtypes = x.weight.dtype, x.grad.dtype, torch.float32, *moments, torch.float32, torch.float32, torch.int8
        sizes = size, size, 1, size, size, groups, groups, size
        for tensor, *wanted in zip(x[:-1], dtypes, sizes, strict=True):
            if tensor is not None and [tensor.dtype, tensor.numel()] != wanted:
                raise ValueError(f"the state of parameter {x.number} no longer suits it: load it with load_state_dict")
        shaped, flat = (x.first, x.second, x.compensation), (x.steps, x.first_scales, x.second_scales)
        if not all(y is None or _lies_as_weight(y, x) for y in shaped):
            return False
        if not all(
            y is None or (type(y) is Tensor and y.is_contiguous() and y.device == x.weight.device) for y in flat
        ):
            return False
        self._checked[x.number] = state
        return True

    def _listed(self, kind: Kind, rows: list[_Row], device: torch.device) -> Listed:
        chunk, chunks, values = dispatch.ADAMW.launcher("triton", device).tiles.chunk, 0, list[int]()
        for row in rows:
            values += *row, chunks
            chunks += ceil_div(row[-1], chunk)
        return Listed(self._tables.sent(tuple(values), device), len(rows), chunks, kind)


def _lies_as_weight(tensor: Tensor, x: ParameterTensors) -> bool:
    """Whether `tensor` and the weight are both dense, with the same order in memory.

    With 8-bit moments both must be contiguous, because the groups that share a scale follow that order.
    """
    weight = x.weight
    if type(tensor) not in _PLAIN or tensor.shape != weight.shape or tensor.device != weight.device:
        return False
    if weight.is_contiguous():
        return tensor.is_contiguous()
    is_dense = weight.permute(weight.dim_order()).is_contiguous()
    return is_dense and tensor.stride() == weight.stride() and x.first_scales is None
