"""Test every op on this device against its fp64 reference, and print a report."""

import argparse
import time
from collections.abc import Iterator

from rooftile.bench import accuracy
from rooftile.bench.runner import Runner
from rooftile.bench.workload import Case
from rooftile.cli import info
from rooftile.cli.arguments import UsageError, checked_device

# Each op's test cases, as a shape and a variant. The first is aligned, and runs in bf16. The second is odd and many
# tiles wide, and runs in fp32. A third, if there is one, runs in fp16.
_ROWS = ((67, 1024), "plain"), ((5, 40003), "plain")
_HEAD = ((67, 64, 1024), "plain"), ((37, 40, 9001), "plain")
_SHAPES = {
    "softmax": (*_ROWS, ((3, 301, 72), "dim-1")),
    "linear_cross_entropy": _HEAD,
    "linear_token_logprobs": _HEAD,
    "divergence": (_ROWS[0], ((5, 40003), "jsd"), ((7, 3000), "reverse")),
    "linear_divergence": (((67, 64, 96, 1024), "plain"), ((37, 40, 24, 9001), "jsd")),
    "grpo_loss": (((3, 9, 1024), "plain"), ((2, 3, 40003), "sequence")),
    "linear_grpo_loss": (((3, 9, 64, 1024), "plain"), ((2, 7, 40, 9001), "sequence")),
    "group_norm": (((3, 64, 1024), "plain"), ((2, 6, 9001), "plain")),
    "rope": (((2, 8, 2, 67, 64), "plain"), ((1, 3, 1, 37, 24), "plain")),
    "causal_conv1d": (((2, 67, 1024, 4), "packed"), ((3, 37, 1001, 3), "plain"), ((2, 37, 72, 7), "packed")),
    "quantize_fp8": (((67, 1024), "transposed"), _ROWS[1]),
    "fp8_linear": (((64, 128, 96), "plain"), ((37, 40, 24), "plain")),
    "lora_linear": (((67, 256, 384, 16), "plain"), ((37, 40, 1001, 5), "plain")),
    "moe": (((67, 256, 128, 4, 2), "plain"), ((37, 40, 101, 5, 3), "gpt-oss")),
    "grouped_linear": (((67, 256, 384, 4), "plain"), ((37, 40, 101, 5), "plain")),
    "attention": (((1, 4, 2, 300, 64), "packed"), ((2, 3, 1, 77, 24), "softcap"), ((1, 8, 2, 200, 128), "sinks")),
    "neighborhood_attention": (((2, 2, 200, 64, 7), "plain"), ((1, 3, 77, 24, 33), "plain")),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="only these (default: all)")


def run(args: argparse.Namespace) -> int:
    for op in set(args.ops).difference(accuracy.OPS):
        raise UsageError(f"OP must be one of {', '.join(accuracy.OPS)}, got {op}")
    info.run(args)
    device, start, bad, count = checked_device(), time.perf_counter(), 0, 0
    print("Largest relative error, forward and backward")
    with Runner(device) as runner:
        for case in _cases(args.ops or accuracy.OPS):
            row = runner.attempt(accuracy.check, case, "rooftile")
            print(f"  {row.status:<12}{case.title:<58}{row.reason or f'{row.error:.1e}'}", flush=True)
            bad, count = bad + (row.status in ("wrong", "failed")), count + 1
    print(f"{bad} of {count} cases went wrong, in {time.perf_counter() - start:.0f} s.", end=" ")
    print("Please send this whole report to rooftile's issue tracker.")
    return int(bad > 0)


def _cases(ops: list[str]) -> Iterator[Case]:
    for op in ops:
        for number, (shape, variant) in enumerate(_SHAPES.get(op, _ROWS)):
            yield Case(op, shape, variant, ("bfloat16", "float32", "float16")[number])
