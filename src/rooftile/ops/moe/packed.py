"""`PackedStack`: frozen, stacked expert weights that are stored in 4 bits but look like a plain tensor.

A model's own code, PEFT and `state_dict` therefore find a parameter of the usual name, shape and dtype. Casting,
moving, transposing and selecting one expert all keep the 4-bit storage, and so does saving the result for backward. Any
other operation gets a dequantised copy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves, tree_map_only

from rooftile.ops import dispatch
from rooftile.ops.lora import four_bits
from rooftile.runtime import checks, library, records

aten = torch.ops.aten

REMEDY = "Save the adapters alone, and merge them into the plain checkpoint; or call model.dequantize() first"


class Packing(NamedTuple):
    codes: Tensor
    #: The format of one matrix, in which the experts' matrices lie one below the other.
    form: four_bits.Format
    #: The shape is (experts, rows, columns), or (rows, columns) for one expert. Each expert fills whole groups.
    shape: tuple[int, ...]
    #: Whether the tensor's last two dimensions are swapped relative to `shape`.
    transposed: bool = False


class PackedStack(Tensor):
    packing: Packing

    @staticmethod
    def __new__(cls: Any, packing: Packing) -> "PackedStack":
        like = torch.empty(packing.shape, device="meta")
        like = like.mT if packing.transposed else like
        place = {"dtype": packing.form.dtype, "device": packing.codes.device}
        stack: PackedStack = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), **place)  # type: ignore[arg-type]
        stack.packing = packing
        return stack

    @property
    def stored_bytes(self) -> int:
        return sum(x.nbytes for x in records.tensors(self.packing))

    def dequantize(self) -> Tensor:
        """Return a plain tensor with the same values and strides."""
        codes, form, shape, transposed = self.packing
        stack = four_bits.dequantize_four_bits(dispatch.select("lora_linear", self), codes, form).view(shape)
        return stack.mT if transposed else stack

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in _KEEPING_PACKED and (packing := _KEEPING_PACKED[op](*args, **kwargs)) is not None:
            # A view must be an inference tensor if and only if its base is one.
            with torch.inference_mode(args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()):
                return cls(packing)
        if _writes_packed(op, args, kwargs):
            # DDP's broadcast, `load_state_dict` and PEFT's parametrisations write back what is already there.
            if op not in (aten.copy_.default, aten.set_.source_Tensor) or not _equal(*args[:2]):
                _refuse_change()
            return args[0]
        # In inference mode, operations such as `to` and `mT` arrive undecomposed, so decompose them here.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Replace the data, as `Module.to` does to move or cast a parameter."""
        if not isinstance(value, PackedStack):
            _refuse_change()
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.packing = value.packing

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_change()

    def untyped_storage(self) -> NoReturn:
        raise RuntimeError(f"quantised experts have no plain storage, and cannot be saved as plain weights. {REMEDY}")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _restored, (self.packing, isinstance(self, torch.nn.Parameter), self.requires_grad)

    # Make `deepcopy` fall back to `__reduce_ex__`. A tensor's own `__deepcopy__` would look for the storage.
    __deepcopy__ = None  # type: ignore[assignment]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedStack(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def unpacked(weight: Tensor) -> Tensor:
    return weight.dequantize() if isinstance(weight, PackedStack) else weight


def stored_bytes(x: Tensor) -> int:
    return x.stored_bytes if isinstance(x, PackedStack) else x.numel() * x.itemsize


def dequantized_bytes(parameters: list[Tensor]) -> int:
    """Return the peak bytes of dequantised weights in `moe`, which dequantises one of these parameters at a time."""
    stacks = (x for x in parameters if isinstance(x, PackedStack))
    return max((x.numel() * library.autocast_dtype(x).itemsize for x in stacks), default=0)


def _restored(packing: Packing, is_parameter: bool, requires_grad: bool) -> Tensor:
    stack = PackedStack(packing)
    return torch.nn.Parameter(stack, requires_grad) if is_parameter else stack.requires_grad_(requires_grad)


def _refuse_change() -> NoReturn:
    raise RuntimeError(f"quantised experts are frozen, and cannot be trained, overwritten or merged into. {REMEDY}")


def _writes_packed(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    parameters = op._schema.arguments
    given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    written = [given.get(x.name) for x in parameters if x.alias_info is not None and x.alias_info.is_write]
    return any(isinstance(x, PackedStack) for x in tree_leaves(written))


def _equal(stack: Tensor, other: Tensor) -> bool:
    return stack is other or torch.equal(stack, other.to(stack.device, stack.dtype))


def _converted(
    stack: PackedStack, dtype: Any = None, device: Any = None, memory_format: Any = None, **options: Any
) -> Packing | None:
    if dtype not in (None, *checks.FLOATS) or memory_format not in (None, torch.preserve_format):
        return None
    # Nothing writes to the codes, so a copy may share them.
    packing = records.map_tensors(lambda x: x.to(device or x.device), stack.packing)
    return packing._replace(form=packing.form._replace(dtype=dtype or stack.dtype))


def _transposed(stack: PackedStack, first: int = 0, second: int = 1) -> Packing | None:
    last_two = {first % stack.dim(), second % stack.dim()} == {stack.dim() - 2, stack.dim() - 1}
    return stack.packing._replace(transposed=not stack.packing.transposed) if last_two else None


def _permuted(stack: PackedStack, dims: list[int]) -> Packing | None:
    return _transposed(stack, -2, -1) if dims in ([1, 0], [0, 2, 1]) else None


def _selected(stack: PackedStack, dim: int, index: int) -> Packing | None:
    codes, form, shape, transposed = stack.packing
    if len(shape) != 3 or dim % 3 or not -shape[0] <= index < shape[0]:
        return None
    return Packing(*four_bits.rows_of(codes, form, index % shape[0] * shape[1], shape[1]), shape[1:], transposed)


#: The operations that keep the 4-bit storage. Each function returns its result's packing, or None if its arguments
#: require a plain tensor.
_KEEPING_PACKED: dict[Any, Callable[..., Packing | None]] = {
    aten.alias.default: _converted,
    aten.clone.default: _converted,
    aten.detach.default: _converted,
    aten._to_copy.default: _converted,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.permute.default: _permuted,
    aten.select.int: _selected,
}
