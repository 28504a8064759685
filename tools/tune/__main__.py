"""Time candidate tiles, and list them with the fastest first. A candidate sets fields of the family's `plans.py`.

    python -m tune op softmax:plain:8192x32768 'softmax=(4096, 8, 32768)' 'softmax=(64, 4, 64); twice=(16384, 16)'
    python -m tune kernels moe
    python -m tune kernels attention --only packed

`op` checks a case of the benchmark against its reference, and times its forward, and its forward with backward.
`kernels` times each kernel of a family alone, with no check. Unless candidates are given, it tries the family's list.
"""

import argparse
import os

from rooftile.bench.unchecked import cases
from tune import search
from tune.families import FAMILIES


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tune", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("mode", choices=["op", "kernels"])
    add("target", help=f"OP[:VARIANT[:SHAPE]] for op, and one of {', '.join(FAMILIES)} for kernels")
    add("candidates", nargs="*", help="FIELD=VALUE, several joined by semicolons")
    add("--seconds", type=float, default=0.02, help="for each timing (default: %(default)s)")
    add("--backend", default="triton", choices=["triton", "cutile"], help="for op")
    add("--dtype", default="bfloat16", help="for op")
    add("--only", default="", metavar="TEXT", help="for kernels: only the searches whose title has this text")
    add("--workers", type=int, default=min(8, os.cpu_count()), help="for kernels: the processes that compile first")
    args = parser.parse_intermixed_args(arguments)
    if args.mode == "op":
        search.tune_op(cases(args.target, args.dtype), args)
    elif args.target in FAMILIES:
        search.tune_kernels(args)
    else:
        parser.error(f"kernels takes one of {', '.join(FAMILIES)}, got {args.target}")


if __name__ == "__main__":
    main()
