"""Time each form of our AdamW beside its floor, PyTorch's fused one and FlashOptim. Each step clips its gradients."""

from functools import partial

import torch

import rooftile
from rooftile.bench import timing
from rooftile.bench.steps import architectures, kernels
from rooftile.bench.workload import Unavailable, require
from rooftile.runtime.devices import default_device, device_name

DEVICE = default_device()
FORMS = {"nearest": {"rounding": "nearest"}, "compensated": {}, "compact": {"moment_bits": 8}}
FORMS["stochastic"] = {"rounding": "stochastic"}


def model_shapes():
    model = architectures.QWEN3_8B
    sizes = (64, 2, 512) if DEVICE.type == "cpu" else (model.hidden, model.layers, model.classes)
    with torch.device("meta"):
        return [
            x.shape for x in require("transformers").AutoModelForCausalLM.from_config(model.config(*sizes)).parameters()
        ]


CASES = {"Qwen3-8B": (model_shapes, torch.bfloat16), "500 adapters": (lambda: [(16, 4096)] * 500, torch.float32)}


def ours(form, weights):
    return (optimizer := rooftile.optim.AdamW(weights, 1e-5, max_grad_norm=1.0, **FORMS[form])), optimizer.step


def after_clipping(optimizer, weights):
    return optimizer, lambda: (torch.nn.utils.clip_grad_norm_(weights, 1.0), optimizer.step())


def flash(weights):
    bits = 24 if weights[0].itemsize == 2 else None
    return after_clipping(require("flashoptim").FlashAdamW(weights, lr=1e-5, master_weight_bits=bits), weights)


PROVIDERS = {f"rooftile, {form}": partial(ours, form) for form in FORMS}
PROVIDERS["PyTorch, fused"] = lambda weights: after_clipping(torch.optim.AdamW(weights, 1e-5, fused=True), weights)
PROVIDERS["FlashOptim"] = flash


def measured(build, weights, bytes_per_s, seconds):
    optimizer, step = build(weights)
    step()
    # The weights and the state are read and written, and the gradients are read for their norm and for the step.
    state = sum(getattr(x, "nbytes", 0) for entries in optimizer.state.values() for x in entries.values())
    floor = 1e3 * 2 * (2 * sum(x.nbytes for x in weights) + state) / bytes_per_s
    ms, host_ms = timing.median_ms(step, DEVICE, seconds)
    busy = sum(x.ms for x in kernels.by_name(step, DEVICE).values())
    ratios = f"; {ms / floor:.2f} of its floor, and its kernels {busy / floor:.2f}"
    return f"{ms:8.3f} ms, and {host_ms:.2f} on the host" + ratios * (state > 0)


def configure(parser):
    parser.add_argument("--seconds", type=float, default=1.0, help="for each timing; default: %(default)s")


def run(args):
    bytes_per_s = timing.measure_ceilings(DEVICE, torch.bfloat16, args.seconds).bytes_per_s
    for case, (shapes, dtype) in CASES.items():
        print(f"{case} in {dtype} on {device_name(DEVICE)}")
        weights = [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes()]
        for name, build in PROVIDERS.items():
            for x in weights:
                x.grad = torch.randn_like(x)
            try:
                print(f"  {name:24}{measured(build, weights, bytes_per_s, args.seconds)}", flush=True)
            except Unavailable as reason:
                print(f"  {name:24}{reason}")
            timing.free_memory(DEVICE)
