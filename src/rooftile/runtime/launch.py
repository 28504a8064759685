"""Launches Triton and cuTile kernels. Every launch in the library goes through this module."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from math import gcd
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from rooftile.runtime import cutile
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Plan

T = TypeVar("T")
Picker = Callable[[list[Any]], tuple[Any, ...]]
Repeater = Callable[[int, tuple[Any, ...]], None]
_dtype_of = attrgetter("dtype")
SCALARS = {NoneType, bool, int, float, str, torch.dtype}
# Compilers specialise a kernel on whether 16 divides an address or a size. The launch cache tells alignments apart up
# to this larger value, in case a compiler looks further.
ALIGNMENT = 64


class Log(NamedTuple):
    """The scratch tensors that a launcher has allocated and the launches that it has made."""

    scratch: list[Tensor]
    #: For each launch: the function that repeats it (None if it cannot be repeated), its grid size and its arguments.
    launches: list[tuple[Repeater | None, int, list[Any]]]


@dataclass(frozen=True, eq=False)
class Launcher(Generic[T]):
    """Launches one family's kernels, in one language and on one device, and holds the tiles tuned for that device."""

    #: A family's `triton` or `cutile` module. Kernels in both have the same names and parameters, except for constants.
    kernels: Any
    device: torch.device
    profile: Profile
    tiles: T
    log: Log | None = None

    def scratch(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate a buffer through which one kernel passes results to the next."""
        x = torch.empty(shape, dtype=dtype, device=self.device)
        if self.log is not None:
            self.log.scratch.append(x)
        return x

    def zero(self, x: Tensor) -> Tensor:
        """Zero `x` in place. A call that does this cannot be cached by `tape.call`."""
        self._note(None, 0, [x])
        return x.zero_()

    def launch(self, kernel: Any, plan: Plan, *args: Any, asserts: bool = False, **constants: Any) -> None:
        """Run `kernel` on `plan`'s tile, which it gets as `BLOCK` and `ROWS`. `asserts` turns on `tl.device_assert`."""
        if plan.programs == 0:
            # The caller may now fill the outputs with PyTorch, so log the call as one that cannot be repeated.
            return self._note(None, 0, [])
        constants["BLOCK"] = plan.block
        if plan.rows:
            constants["ROWS"] = plan.rows
        values = [*args, *map(constants.__getitem__, kernel.arg_names[len(args) :])]
        repeat = None
        # Both languages launch on the current device, whichever holds the tensors.
        with torch.accelerator.device_index(self.device.index):
            if type(kernel) is cutile.Kernel:
                kernel.launch(plan, self.device, values)
            elif self.profile.direct_launch:
                repeat = self._launch_directly(kernel, plan, values, asserts)
            else:
                self._dispatch(kernel, plan, values, asserts)
        self._note(repeat, plan.programs, values)

    def _note(self, repeat: Repeater | None, programs: int, values: list[Any]) -> None:
        if self.log is not None:
            self.log.launches.append((repeat, programs, values))

    def _dispatch(self, kernel: Any, plan: Plan, values: list[Any], asserts: bool) -> Any:
        """Launch through Triton's own dispatch, and return the compiled kernel, or None in the interpreter."""
        import triton.language as tl

        options = dict(self.profile.options)
        if self.profile.warp_size:
            # Triton's default for fusing a multiplication and an addition differs between versions.
            warps = min(plan.warps, self.profile.max_warps)
            options.update(num_warps=warps, num_stages=plan.stages, enable_fp_fusion=True)
        if plan.registers:
            options["maxnreg"] = plan.registers
        if asserts:
            # Debug mode would also check every integer operation for overflow.
            options.update(debug=True, sanitize_overflow=False)
        values = [getattr(tl, str(x).removeprefix("torch.")) if type(x) is torch.dtype else x for x in values]
        return kernel[(plan.programs,)](*values, **options)

    def _launch_directly(self, kernel: Any, plan: Plan, values: list[Any], asserts: bool) -> Repeater | None:
        """Skip Triton's dispatch where an earlier launch shows which compiled kernel it would pick."""
        form = _form_of(kernel.fn, *map(type, values))
        if form is None:
            self._dispatch(kernel, plan, values, asserts)
            return None
        tensors = form.tensors(values)
        addresses = [*map(Tensor.data_ptr, tensors)]
        offsets = () if gcd(ALIGNMENT, *addresses) == ALIGNMENT else tuple([x % ALIGNMENT for x in addresses])
        signature = *map(_dtype_of, tensors), offsets, *map(_size_class, form.sizes(values)), form.constants(values)
        if descriptors := form.descriptors(values):
            signature += tuple([(x.base.dtype, *x.block_shape) for x in descriptors])
        known = _known_launch(form, self.device, self.profile, plan[2:], asserts, signature)
        if known:
            known[0](plan.programs, form.operands(values + addresses))
        elif compiled := self._dispatch(kernel, plan, values, asserts):
            known.append(_repeater(compiled, self.device))
        return known[0] if known else None


@dataclass(frozen=True, eq=False)
class _Form:
    """Selects the arguments that a kernel is specialised on.

    Tensors count by dtype and alignment, descriptors by dtype and block, sizes by divisibility, and constants by value.
    """

    tensors: Picker
    descriptors: Picker
    sizes: Picker
    constants: Picker
    #: Given the arguments followed by the tensors' addresses, returns the arguments with addresses in place of tensors.
    operands: Picker


@cache
def _form_of(function: Any, *kinds: type) -> _Form | None:
    """Classify a kernel's arguments by type. Return None if one may hide addresses, as a tuple can."""
    tensors: list[int] = []
    descriptors, sizes, constants, operands = [], [], [], list(range(len(kinds)))
    for position, (name, kind) in enumerate(zip(inspect.signature(function).parameters, kinds, strict=True)):
        if issubclass(kind, Tensor):
            operands[position] = len(kinds) + len(tensors)
            tensors.append(position)
        elif is_descriptor(kind):
            descriptors.append(position)
        elif kind not in SCALARS:
            return None
        elif name.isupper() or kind not in (int, float, NoneType):
            constants.append(position)
        elif kind is int:
            sizes.append(position)
    return _Form(*map(picker, (tensors, descriptors, sizes, constants, operands)))


def is_descriptor(kind: type) -> bool:
    """Triton and Gluon each have a class of this name."""
    return kind.__name__ == "TensorDescriptor"


def descriptor_like(example: Any, **fields: Any) -> Any:
    """Copy a descriptor with some changes. Its constructor's checks, or `copy.copy`, would outlast the launch."""
    descriptor = object.__new__(type(example))
    descriptor.__dict__ = example.__dict__ | fields
    return descriptor


def picker(positions: list[int]) -> Picker:
    """Return a function that picks these positions as a tuple. `itemgetter` does so only for two or more."""
    return itemgetter(*positions) if len(positions) > 1 else lambda values: tuple([values[i] for i in positions])


@lru_cache(4096)
def _size_class(size: int) -> int:
    """Map a size to its key in the launch cache, such that most new lengths reuse an existing key.

    Triton specialises only on whether a size is 1, is a multiple of 16, or exceeds 32 bits.
    """
    return 2 * gcd(size, ALIGNMENT) if 1 < size < 2**31 else size


@lru_cache(4096)
def _known_launch(*signature: Any) -> list[Repeater]:
    """Return the launch cache's entry for this signature: a list that is empty until the first launch fills it."""
    return []


def _repeater(compiled: Any, device: torch.device) -> Repeater:
    """Return a function that calls the compiled kernel directly, with no Triton hooks, as PyTorch's compiler does."""
    from triton.runtime import driver

    run, stream, index = compiled.run, driver.active.get_current_stream, device.index

    def repeat(programs: int, operands: tuple[Any, ...]) -> None:
        # Holding `compiled` keeps its function loaded.
        run(programs, 1, 1, stream(index), compiled.function, compiled.packed_metadata, None, None, None, *operands)

    return repeat
