"""The patch for a vision tower. It computes an image once if a batch repeats it, as the rows of DPO and GRPO do."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _modules, _origins, _peft, _torch
from rooftile.integrations.transformers import forwards, hollow, readers, trials
from rooftile.integrations.transformers.calls import DOCUMENT_KEYWORDS, LOSS_KEYWORDS, Signature, parameter_names
from rooftile.integrations.transformers.rule import Request, Rule
from rooftile.runtime.devices import is_capturing

_GRID = "grid_thw"
_DRAWS = "a dropout is active, and each image needs its own random numbers"
# Images are told apart by this many of their values. Those that seem equal are then compared in full.
_GLIMPSE = 256


class _Image(NamedTuple):
    #: The image's part of the tower's input: one entry of a batch of pictures, or the image's patches.
    pixels: Tensor
    grid: tuple[int, ...] = ()


class TowerPatch(forwards.Patch):
    dormant = True

    def __init__(self, tower: Module) -> None:
        super().__init__()
        self.signature = Signature(tower)
        #: For each state in which the tower has been tried, why it does not treat each image separately, or None.
        self._obstacles: dict[Hashable, str | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_obstacles": {}}

    def forward(self, tower: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.signature.names, args, strict=False)) | kwargs
        images = [] if torch.compiler.is_compiling() or not forwards.in_use(tower) else self._images(arguments)
        firsts = _firsts(images) if len(images) > 1 else []
        if len(distinct := list(dict.fromkeys(firsts))) == len(firsts):
            return self.original(tower)(*args, **kwargs)
        run, kept = partial(self._run, tower, arguments), [images[i] for i in distinct]
        obstacle = _why_not(tower) or self._tried(tower, run, kept)
        if obstacle or (output := _unless_it_draws(run, kept)) is None:
            self.activity.fell_back(obstacle or _DRAWS, expected=True)
            return self.original(tower)(*args, **kwargs)
        self.activity.ran("each image once")
        return _torch.tree_map_only(Tensor, partial(_repeated, kept, [distinct.index(i) for i in firsts]), output)

    def _images(self, arguments: dict[str, Any]) -> list[_Image]:
        """List the call's images, if no other argument tells them apart."""
        name, grid = self.signature.names[0], arguments.get(_GRID)
        others = [x for key, x in arguments.items() if key not in (name, _GRID, *LOSS_KEYWORDS, *DOCUMENT_KEYWORDS)]
        pixels, plain = arguments.get(name), all(isinstance(x, bool | int | str | None) for x in others)
        if not plain or type(pixels) is not Tensor or pixels.requires_grad or not pixels.numel():
            return []
        if is_capturing(pixels.device) or _torch.is_faking():
            return []
        if grid is None:
            return [_Image(x) for x in pixels.split(1)] if pixels.dim() == 4 else []
        grids = [tuple(x) for x in grid.tolist()]
        sizes = [torch.Size(x).numel() for x in grids]
        return list(map(_Image, pixels.split(sizes), grids)) if sum(sizes) == len(pixels) and all(sizes) else []

    def _run(self, tower: Any, arguments: dict[str, Any], images: Sequence[_Image]) -> Any:
        changed = {self.signature.names[0]: torch.cat([x.pixels for x in images])}
        if images[0].grid:
            changed[_GRID] = arguments[_GRID].new_tensor([x.grid for x in images])
        return self.original(tower)(**arguments | changed)

    def _tried(self, tower: Any, run: Callable[..., Any], images: list[_Image]) -> str | None:
        small, large = (choose(images, key=lambda x: len(x.pixels)) for choose in (min, max))
        modes = tuple(x.training for x in _modules.within(tower))
        key = hollow.signature(tower), modes, _peft.adapters_at_work(tower), len(small.pixels) == len(large.pixels)
        if key not in self._obstacles:
            self._obstacles[key] = _why_images_meet(run, small, large)
        return self._obstacles[key]


def _firsts(images: list[_Image]) -> list[int]:
    """Return, for each image, the index of the first image that equals it."""
    values = [x.pixels.flatten() for x in images]
    count = min(_GLIMPSE, *map(len, values))
    glimpses = torch.stack([x[:: len(x) // count][:count] for x in values])
    seen: dict[Hashable, list[int]] = {}
    firsts = []
    for number, (image, glimpse) in enumerate(zip(images, glimpses.tolist(), strict=True)):
        alike = seen.setdefault((image.grid, *glimpse), [])
        firsts.append(next((i for i in alike if torch.equal(values[i], values[number])), number))
        alike += [number] * (firsts[-1] == number)
    return firsts


def _why_not(tower: Module) -> str | None:
    modules = _modules.within(tower)
    if any(map(_modules.is_sharded, modules)):
        return "the tower is sharded, and every rank must call it alike"
    if _hooks.has_global_hooks() or any(readers.has_own_hooks(x) for x in modules[1:] if readers.is_watched(x)):
        return "a hook or another forward would see that an image is missing"
    if not all(_origins.is_library_code(type(x).forward) for x in modules):
        return "the tower has a user-defined module"
    return "it keeps statistics of its batches" if any("running_mean" in _modules.buffers(x) for x in modules) else None


def _why_images_meet(run: Callable[..., Any], image: _Image, other: _Image) -> str | None:
    """Say why one image's result may depend on the others, or return None.

    The real tower runs twice on three images. The first and the last are equal, and only the middle one changes between
    the runs.
    """
    images, outputs = [image, other, image], [list[Tensor](), list[Tensor]()]
    for found, pixels in zip(outputs, (other.pixels, 0.5 - other.pixels), strict=True):
        with torch.no_grad():
            if (output := _unless_it_draws(run, [image, other._replace(pixels=pixels), image])) is None:
                return _DRAWS
        _torch.tree_map_only(Tensor, found.append, output)
    for first, second in zip(*outputs, strict=True):
        parts, changed = _parts(images, first), _parts(images, first != second)
        if parts is None or changed is None or not changed[1].reshape(len(changed[1]), -1).any(1).all():
            return "its results are not laid out image by image"
        gap = (parts[0] - parts[2]).float().norm() / parts[0].float().norm()
        if changed[0].any() or changed[2].any() or not gap <= 4 * torch.finfo(torch.bfloat16).eps:
            return "an image's result depends on the others"
    return None


def _unless_it_draws(run: Callable[..., Any], images: list[_Image]) -> Any:
    """Return the tower's result. If the tower drew random numbers, restore the random state and return None."""
    device = images[0].pixels.device
    generators = [torch.default_generator]
    generators += [] if device.type == "cpu" else [torch.get_device_module(device).default_generators[device.index]]
    before, output = [x.get_state() for x in generators], run(images)
    if all(torch.equal(x.get_state(), state) for x, state in zip(generators, before, strict=True)):
        return output
    for generator, state in zip(generators, before, strict=True):
        generator.set_state(state)
    return None


def _parts(images: Sequence[_Image], output: Tensor) -> Sequence[Tensor] | None:
    """Split a result into equal parts for the images, or into parts that are in proportion to their patches."""
    rows, total = len(output) if output.dim() else 0, sum(len(x.pixels) for x in images)
    if rows == len(images):
        return output.tensor_split(rows)
    if not rows or any(len(x.pixels) * rows % total for x in images):
        return None
    return torch.split(output, [len(x.pixels) * rows // total for x in images])


def _repeated(images: Sequence[_Image], numbers: list[int], output: Tensor) -> Tensor:
    if (parts := _parts(images, output)) is None:
        raise RuntimeError("the vision tower's results are not laid out as they were: pass share_prefixes=False")
    return torch.cat([parts[i] for i in numbers])


def _match(module: Module) -> bool:
    names = parameter_names(type(module).forward) if hasattr(type(module), "loss_function") else []
    return "input_ids" not in names and (names[:1] == ["pixel_values"] or names[1:2] == [_GRID])


def _probe(tower: Module, request: Request) -> TowerPatch | None:
    if any(forwards.find(x, TowerPatch) for x in request.holders_of(tower)) or tower is request.model:
        return None
    trials.require_own_forward(tower)
    return TowerPatch(tower)


RULE = Rule("share_images", _match, _probe, keyword="share_prefixes", optional=True)
