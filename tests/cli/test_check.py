"""What `rooftile check` needs."""

import subprocess
import sys

PEERS = "transformers", "peft", "trl", "liger_kernel", "torchao", "cut_cross_entropy", "rooftile.bench.providers"
PROGRAM = """
import sys, torch
from rooftile.bench import accuracy
from rooftile.cli import check, main

assert main(["check", "nothing"]) == 2
assert accuracy.check(next(check._cases(["swiglu"])), "rooftile", torch.device("cpu")).status == "ok"
print(*sys.modules)
"""


def test_it_imports_none_of_the_benchmarks_peers():
    modules = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout.split()
    assert "rooftile.bench.accuracy" in modules and not set(PEERS) & set(modules)
