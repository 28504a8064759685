"""Compile the test suite's Triton kernels for a GPU on a machine without one, and carry them there.

    python tools/gpu/precompile.py build sm90 kernels.tar.xz [PYTEST ARGS]     # anywhere
    python tools/gpu/precompile.py install kernels.tar.xz                      # on the machine with the GPU

Triton finds a kernel again only if both machines have the same build of it, and the same source of that kernel.
`build` runs the tests with each launch replaced by its compilation, so their verdicts mean nothing.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_TARGET = "PRECOMPILE_FOR"


def build(target: str, archive: Path, pytest_args: list[str]) -> None:
    # The cache is kept between builds, so that only new kernels are compiled.
    cache = ROOT / "build" / f"kernels-{target}"
    env = os.environ | {_TARGET: target, "TRITON_CACHE_DIR": str(cache), "TRITON_STORE_BINARY_ONLY": "1"}
    paths = ROOT / "tools/gpu", ROOT / "tests/support"
    env |= {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, paths))}
    # Without their asserts, tests go on to their later launches.
    env |= {"PYTHONOPTIMIZE": "1"}
    options = ["-p", "precompile", "--assert=plain", "--tb=no", "-qq", "-rN", "-W", "ignore", "-n", "auto"]
    tests = pytest_args or ["tests/ops", "-k", "not [torch] and not [torch- and not compile and not inductor"]
    start = time.time()
    subprocess.run([sys.executable, "-m", "pytest", *options, *tests], env=env, cwd=ROOT)
    folders = sorted({path.parent for path in cache.glob("*/__grp__*.json") if path.parent.stat().st_mtime >= start})
    with tarfile.open(archive, "w:xz") as file:
        for folder in folders:
            file.add(folder, folder.name)
    print(f"{len(folders)} kernels are in {archive}")


def install(archive: Path) -> None:
    from triton import knobs

    cache = Path(knobs.cache.dir)
    shutil.unpack_archive(archive, cache)
    # Triton lists a kernel's files by their absolute paths.
    for index in cache.glob("*/__grp__*.json"):
        names = json.loads(index.read_text())["child_paths"]
        index.write_text(json.dumps({"child_paths": {name: str(index.parent / name) for name in names}}))


def pytest_configure() -> None:
    """Replace each launch with its compilation. `build` loads this module as a pytest plugin."""
    import offline
    import torch
    from triton import knobs

    def mark_as_used(metadata_group, **_):
        os.utime(Path(next(iter(metadata_group.values()))).parent)

    knobs.compilation.listener = mark_as_used
    torch.testing.assert_close = lambda *_, **__: None
    offline.compile_in_place_of_launching(os.environ[_TARGET])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    building = commands.add_parser("build")
    building.add_argument("target", choices=["sm80", "sm90", "sm100", "gfx942", "gfx950"])
    building.add_argument("archive", type=Path)
    building.add_argument("pytest_args", nargs=argparse.REMAINDER)
    commands.add_parser("install").add_argument("archive", type=Path)
    args = parser.parse_args()
    if args.command == "build":
        build(args.target, args.archive, args.pytest_args)
    else:
        install(args.archive)


if __name__ == "__main__":
    main()
