"""The operators in plain PyTorch. The host does not know each expert's count of rows, so they work on equal pieces."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rooftile.matmul import dense
from rooftile.ops.moe import activation, fp8
from rooftile.ops.moe.activation import Gating
from rooftile.ops.moe.operands import Activated, ActivationGradients, Product, SortedRows
from rooftile.runtime.library import compute_dtype, widen
from rooftile.runtime.tiling import ceil_div


def _pieces(starts: Tensor, rows: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each piece's expert, of shape (1,), and its sorted rows' indices, padded with the index `rows`."""
    starts, experts = starts.long(), len(starts) - 1
    height = max(1, ceil_div(rows, experts))
    counts = (starts.diff() + height - 1) // height
    lasts, numbers = counts.cumsum(0), torch.arange(min(rows, 2 * experts), device=starts.device)
    owners = torch.searchsorted(lasts, numbers, right=True).clamp(max=experts - 1)
    tops = starts[owners] + (numbers - (lasts - counts)[owners]) * height
    at = tops[:, None] + torch.arange(height, device=starts.device)
    return zip(owners[:, None], at.where(at < starts[owners + 1][:, None], rows), strict=True)


def _take(x: SortedRows, at: Tensor) -> Tensor:
    """Gather the sorted rows at these indices, with zeros for the padding."""
    inside = at.clamp(max=x.height - 1)
    return x.data[inside if x.order is None else x.order[inside]].where((at == inside)[:, None], 0)


def _rounded(product: Product) -> Product:
    """Return the product with its operands quantised to FP8 and dequantised again."""
    wide, (product, scales) = compute_dtype(product.weight.dtype), fp8.quantized("torch", product)
    x, weight = product.x.data.to(wide) * scales.x[:, None], product.weight.to(wide) * scales.weight[..., None]
    return product._replace(x=product.x._replace(data=x), weight=weight)


def _product(starts: Tensor, product: Product) -> Tensor:
    """Compute the product in at least fp32, with zeros in the rows that belong to no expert."""
    x, weight, bias, reduced, expansion, _ = _rounded(product) if product.fp8 else product
    result = weight.new_zeros((x.height + 1, weight.shape[1]), dtype=compute_dtype(weight.dtype))
    for expert, at in _pieces(starts, x.height):
        piece = dense.product(_take(x, at), weight[expert][0].T, result.dtype)
        if reduced is not None and expansion is not None:
            dense.add(piece, _take(SortedRows(reduced), at), expansion[expert][0].T)
        result[at] = piece if bias is None else piece + bias[expert]
    return result[:-1]


def multiply(out: Tensor, starts: Tensor, product: Product, places: Tensor | None) -> None:
    out[slice(None) if places is None else places] = _product(starts, product).to(out.dtype)


def activate(out: tuple[Tensor, Tensor | None], starts: Tensor, product: Product, gating: Gating) -> None:
    before = _product(starts, product)
    out[0].copy_(activation.apply(before, gating))
    if out[1] is not None:
        (gate, up), limit = activation.split(before, gating), gating.activation.limit
        if limit is not None:
            gate = gate.masked_fill(gate > limit, torch.inf)
            up = None if up is None else torch.where(up.abs() > limit, up * torch.inf, up)
        out[1].copy_(gate if up is None else torch.cat([gate, up], 1))


def differentiate(out: ActivationGradients, starts: Tensor, grad: Tensor, gating: Gating, activated: Activated) -> None:
    before, grad, scales = widen(activated.before), widen(grad), activated.scales.view(-1, 1)
    result, scales = activation.apply(before, gating._replace(interleaved=False)), scales[activated.slots]
    if out.d_before is not None:
        out.d_before.copy_(_through_activation(grad * scales, before, gating))
    if out.scaled is not None:
        out.scaled.copy_(result * scales)
    if out.d_scales is not None:
        rows = torch.arange(len(grad), device=grad.device)
        out.d_scales.view(-1)[activated.slots] = (
            (grad * result).sum(1).where((rows >= starts[0]) & (rows < starts[-1]), 0)
        )


def _through_activation(grad: Tensor, before: Tensor, gating: Gating) -> Tensor:
    """Return the gradient of the activation's input, by hand, since autograd is unavailable inside an operator."""
    function, _, alpha, limit, _ = gating.activation
    gate, up = activation.split(before, gating._replace(interleaved=False))
    d_gate = grad if up is None else grad * activation.of_up(up, gating.activation)
    if function == "relu_squared":
        d_gate = d_gate * 2 * (alpha * gate).relu()
    elif function == "silu":
        d_gate = torch.ops.aten.silu_backward(d_gate, alpha * gate)
    else:
        d_gate = torch.ops.aten.gelu_backward(d_gate, alpha * gate, approximate="tanh")
    if limit is not None:
        d_gate = d_gate.masked_fill(gate > limit, 0)
    if up is None:
        return d_gate
    d_up = grad * activation.of_gate(gate, gating.activation)
    d_up = d_up if limit is None else d_up.masked_fill(up.abs() > limit, 0)
    return torch.stack([d_gate, d_up], 2 if gating.interleaved else 1).flatten(1)


def sum_outer_products(out: Tensor, starts: Tensor, left: SortedRows, right: SortedRows) -> None:
    total = torch.zeros_like(out, dtype=compute_dtype(out.dtype))
    for expert, at in _pieces(starts, left.height):
        total.index_add_(0, expert, dense.product(_take(left, at).T, _take(right, at), total.dtype)[None])
    out.copy_(total)


def combine(out: Tensor, by_slot: Tensor, ids: Tensor, scales: Tensor | None, experts: int) -> None:
    terms = widen(by_slot).view(*ids.shape, out.shape[1])
    terms = terms if scales is None else terms * scales[..., None]
    out.copy_(terms.where(((ids >= 0) & (ids < experts))[..., None], 0).sum(1))
