"""One launch rotates q and k."""

from torch import Tensor

from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients
from rooftile.runtime.tiling import Plan, Tile, ceil_div, next_power_of_2


def rope(
    launcher: Launcher[Tile], out: Gradients, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, inverse: bool
) -> None:
    batch, q_heads, length, channels = q.shape
    if cos.stride(2) != 1 or cos.stride() != sin.stride():
        cos, sin = cos.contiguous(), sin.contiguous()
    tables, _, turned = cos.shape
    # A tile is positions by heads by channels.
    room = max(1, launcher.tiles.block // next_power_of_2(channels))
    q_heads, k_heads = min(room, next_power_of_2(q_heads)), min(room, next_power_of_2(k.shape[1]))
    rows = room // max(q_heads, k_heads)
    steps = ceil_div(length, rows)
    programs = min(batch * steps, launcher.profile.max_programs)
    plan = Plan(programs, next_power_of_2(turned // 2), launcher.tiles.warps, rows=rows)
    args = *_operand(q, out[0]), *_operand(k, out[1]), cos, sin, cos.stride(0) if tables > 1 else 0, cos.stride(1)
    sizes = {"HALF": turned // 2, "CHANNELS": channels, "REST": next_power_of_2(channels - turned)}
    sizes |= {"Q_HEADS": q_heads, "K_HEADS": k_heads, "INVERSE": inverse}
    launcher.launch(launcher.kernels._rope, plan, *args, batch, length, steps, asserts=False, **sizes)


def _operand(x: Tensor, out: Tensor | None) -> tuple[Tensor | int | None, ...]:
    if out is None or not out.numel():
        return None, 0, 0, 0, None, 0, 0, 0
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, *x.stride()[:3], out, *out.stride()[1:3], x.shape[1]
