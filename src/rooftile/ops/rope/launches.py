"""One launch rotates q and k."""

from torch import Tensor

from rooftile.runtime import tiling
from rooftile.runtime.backends import Kernels
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch
from rooftile.runtime.tiling import next_power_of_2


def rope(
    kernels: Kernels,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    inverse: bool,
    needs: list[bool],
    new_q: Tensor,
    new_k: Tensor,
) -> None:
    profile, (batch, _, length, channels) = profile_for(q.device), q.shape
    if cos.stride(2) != 1 or cos.stride() != sin.stride():
        cos, sin = cos.contiguous(), sin.contiguous()
    half, block = cos.shape[2] // 2, next_power_of_2(channels)
    # A tile is positions by heads by channels.
    room = max(1, profile.stream.block // block)
    q_heads, k_heads = (min(room, next_power_of_2(x.shape[1])) for x in (q, k))
    rows = room // max(q_heads, k_heads)
    steps = tiling.ceil_div(length, rows)
    plan = tiling.Plan(min(batch * steps, profile.max_programs), next_power_of_2(half), profile.stream.warps, rows=rows)
    launch(
        kernels._rope, plan, q.device, *_operand(q, new_q), *_operand(k, new_k),
        cos, sin, cos.stride(0) if len(cos) > 1 else 0, cos.stride(1), batch, length, steps,
        INVERSE=inverse, HALF=half, CHANNELS=channels, REST=next_power_of_2(channels - 2 * half),
        Q_HEADS=q_heads, K_HEADS=k_heads,
    )  # fmt: skip


def _operand(x: Tensor, out: Tensor) -> tuple[Tensor | int | None, ...]:
    if not out.numel():
        return None, 0, 0, 0, None, 0, 0, 0
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, *x.stride()[:3], out, *out.stride()[1:3], x.shape[1]
