"""Check and time one case under candidate tiles, which are named as in the op's `plans.py`. For example:

python tools/tune.py softmax 8192x32768 'softmax=(4096, 8, 32768)' 'softmax=(64, 4, 64); twice=(16384, 16)'
python tools/tune.py swiglu 16384x14336 'block=2048; warps=8'
"""

import argparse
import ast
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch

from rooftile.bench import measure, timing
from rooftile.bench.workload import Case
from rooftile.ops import dispatch
from rooftile.runtime import devices, family


def changed(tiles, candidate):
    for assignment in filter(None, candidate.split(";")):
        name, text = map(str.strip, assignment.split("="))
        value = ast.literal_eval(text)
        tiles = tiles._replace(**{name: type(getattr(tiles, name))(*value) if isinstance(value, tuple) else value})
    return tiles


@contextmanager
def tried(op, backend, candidate):
    """The op's family runs under that candidate on this device."""
    # The benchmark has a name of its own for `rms_norm` with a gate, which runs the layer norm's kernels.
    op = "layer_norm" if op == "gated_rms_norm" else op
    tuning, own = dispatch.OPS[op].family.tuning, devices.profile_for(devices.default_device())
    family._launcher.cache_clear()
    try:
        with patch.dict(getattr(tuning, backend), {own.name: changed(tuning.tiles(own, backend), candidate)}):
            yield
    finally:
        family._launcher.cache_clear()


@contextmanager
def candidate_of(op, provider):
    """A provider's name may end in a candidate, as `rooftile-triton@block=2048;warps=8` does. Gives the bare name."""
    name, _, candidate = provider.partition("@")
    with tried(op, name.split("-")[1], candidate) if candidate else nullcontext():
        yield name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("op")
    parser.add_argument("shape")
    parser.add_argument("candidates", nargs="*", help="FIELD=VALUE, several joined by semicolons")
    parser.add_argument("--variant", default="plain")
    parser.add_argument("--backend", default="triton", choices=["triton", "cutile"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--seconds", type=float, default=0.02)
    args = parser.parse_intermixed_args()

    case = Case(args.op, tuple(map(int, args.shape.split("x"))), args.variant, args.dtype)
    device = devices.default_device()
    own, ceilings = devices.profile_for(device), timing.measure_ceilings(device, torch.bfloat16, args.seconds)
    print(f"{case.title}: time / floor for forward, and with backward")
    for candidate in ["", *args.candidates]:
        with tried(args.op, args.backend, candidate):
            row = measure.measure(case, f"rooftile-{args.backend}", device, ceilings, args.seconds)
        ratios = " ".join(f"{t.ratio:.2f}" for t in (row.forward, row.forward_backward) if t)
        print(f"{ratios or f'{row.status}: {row.reason}'}  {candidate or own.name}", flush=True)


if __name__ == "__main__":
    main()
