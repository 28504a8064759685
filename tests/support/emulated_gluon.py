"""The Gluon kernels' formulas in PyTorch. No interpreter runs Gluon, so on a CPU these test the code around them."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from rooftile.runtime import hopper
from rooftile.runtime.launch import Launcher, is_descriptor


def _activated(gate, up, gelu):
    return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up


def _side_by_side(x, weights, narrow, expansion):
    total = x.float() @ torch.cat(weights).float().T
    if narrow is not None:
        total[:, : len(expansion)] += narrow.float() @ expansion.float().T
    return total.split([len(w) for w in weights], 1)


def _write(outputs, values):
    for out, x in zip(outputs, values, strict=False):
        if out is not None:
            out.copy_(x)


def _adapted_outputs(x, w0, w1, w2, narrow, expansion, *ys):
    _write(ys, _side_by_side(x, [w for w in (w0, w1, w2) if w is not None], narrow, expansion))


def _gated_outputs(x, w_gate, w_up, narrow, expansion, gate, up, product, gelu):
    pair = [y.to(x.dtype).float() for y in _side_by_side(x, [w_gate, w_up], narrow, expansion)]
    _write((gate, up, product), (*pair, _activated(*pair, gelu)))


def _input_gradient(*args):
    terms, (gate, up, *outputs, gelu) = args[:8], args[8:]
    total = sum(a.float() @ b.float() for a, b in zip(terms[::2], terms[1::2], strict=True) if a is not None)
    if gate is None:
        return _write(outputs, [total])
    with torch.enable_grad():
        product = _activated(*(pair := [x.detach().float().requires_grad_() for x in (gate, up)]), gelu)
        gradients = torch.autograd.grad(product, pair, total)
    _write(outputs, (*gradients, product.detach()))


def _sorted_products(starts, experts, x, weight, bias, out, places, width, transposed):
    for i, (matrix, (begin, end)) in enumerate(zip(weight.chunk(experts), pairwise(starts.tolist()), strict=True)):
        total = x[begin:end].float() @ (matrix.T if transposed else matrix).float() + (0 if bias is None else bias[i])
        out[slice(begin, end) if places is None else places[begin:end]] = total.to(out.dtype)


def _sorted_outer_products(starts, tasks, left, right, out, height):
    _write(out.split(height), [left[a:b].float().T @ right[a:b].float() for a, b in pairwise(starts.tolist())])


def _tensor_of(x):
    return x.base.flatten(0, -2) if is_descriptor(type(x)) else x


def install(monkeypatch):
    launch = Launcher.launch

    def emulating(launcher, kernel, plan, *args, **constants):
        if not kernel.fn.__module__.endswith("gluon"):
            return launch(launcher, kernel, plan, *args, **constants)
        assert plan.programs > 0 and len(args) == len(kernel.arg_names)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            globals()[kernel.fn.__name__](*map(_tensor_of, args))

    monkeypatch.setattr(hopper, "_can_compile", lambda device: True)
    monkeypatch.setattr(Launcher, "launch", emulating)
