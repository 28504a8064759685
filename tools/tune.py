"""Check and time one case under candidate values of a profile's fields. For example:

python tools/tune.py softmax 8192x32768 'softmax=(4096, 8, 32768)' 'softmax=(64, 4, 64); twice=(16384, 16)'
"""

import argparse
import ast
import os
from dataclasses import replace

import torch

from rooftile.bench import measure, timing
from rooftile.bench.workload import Case
from rooftile.runtime import devices, profiles


def changed(profile: profiles.Profile, candidate: str) -> profiles.Profile:
    for assignment in filter(None, candidate.split(";")):
        name, text = map(str.strip, assignment.split("="))
        value = ast.literal_eval(text)
        profile = replace(
            profile, **{name: type(getattr(profile, name))(*value) if isinstance(value, tuple) else value}
        )
    return profile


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
    own = replace(own, cutile={}, **own.cutile) if args.backend == "cutile" else own
    print(f"{case.title}: time / floor for forward, and with backward")
    for number, candidate in enumerate(["", *args.candidates]):
        profiles.PROFILES[str(number)] = changed(own, candidate)
        os.environ["ROOFTILE_PROFILE"] = str(number)
        row = measure.measure(case, f"rooftile-{args.backend}", device, ceilings, args.seconds)
        ratios = " ".join(f"{t.ratio:.2f}" for t in (row.forward, row.forward_backward) if t)
        print(f"{ratios or f'{row.status}: {row.reason}'}  {candidate or own.name}", flush=True)


if __name__ == "__main__":
    main()
