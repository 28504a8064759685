import copy
import json
from pathlib import Path

import pytest

from rooftile.bench import results
from rooftile.bench.trainers import results as trainer_results
from rooftile.cli import main

ROOT = Path(__file__).parents[2]
STORED = [ROOT / "tests/data/results-v1.json", *sorted(ROOT.glob("benchmarks/results/*.json"))]
SAMPLE = json.loads(STORED[0].read_text())
SAMPLE["measurements"][0]["step"] = {"first_ms": 2500.0, "kernels": {"matmul": {"ms": 166.2, "launches": 339}}}
SAMPLE["measurements"][0]["step"]["recompiled_ms"] = [1500.0, 2000.0]


def places(value, path=()):
    """Yield each value in a JSON document, with its path."""
    yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(child, (*path, key))


def changed(path, value):
    parent = content = copy.deepcopy(SAMPLE)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return content


@pytest.fixture
def write(tmp_path):
    def run(content):
        (tmp_path / "run.json").write_text(json.dumps(content))
        return tmp_path / "run.json"

    return run


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_stored_files_open_whole(tmp_path, stored):
    module = trainer_results if results.benchmark_of(stored) == "trainer" else results
    module.save(module.load(stored), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(stored.read_text())


def test_a_step_is_shown(write, capsys):
    assert main(["bench", "--show", str(write(SAMPLE | {"tag": "$a^$ [/b]"}))]) == 0
    output = capsys.readouterr().out
    assert "166/339" in output
    assert "2.50" in output
    assert "recompiled in 2 steps of 3.5 s" in output


def test_unknown_keys_are_ignored_at_every_level(write):
    expected = results.load(write(SAMPLE))
    for path, value in places(SAMPLE):
        # These two fields are mappings with free names.
        if isinstance(value, dict) and path[-1:] not in (("versions",), ("kernels",)):
            assert results.load(write(changed((*path, "later"), [1]))) == expected, path


@pytest.mark.parametrize(
    "bad", [None, "1", True, [], -1, float("nan"), float("inf"), -(10**400)], ids=lambda x: repr(x)[:5]
)
def test_no_number_can_be_anything_else(write, bad):
    for path, value in places(SAMPLE):
        if isinstance(value, int | float) and (path[-1], bad) != ("error", None):
            name = path[-2] if isinstance(path[-1], int) else path[-1]
            with pytest.raises(ValueError, match=f"not a rooftile benchmark file: .*{name}"):
                results.load(write(changed(path, bad)))


def test_nothing_else_can_be_a_number(write):
    for path, value in places(SAMPLE):
        if path and not isinstance(value, int | float) and path[-1] != "error":
            with pytest.raises(ValueError, match="not a rooftile benchmark file"):
                results.load(write(changed(path, 7)))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("bytes_per_s",), None, "bytes_per_s: Input should be a valid number"),
        (("flops_per_s",), 0, "flops_per_s cannot be 0"),
        (("measurements", 0, "forward", "floor_ms"), 0, "measurements.0.forward: floor_ms cannot be 0"),
        (("measurements", 0, "forward", "ms"), 1e308, "ms cannot be 1e+308"),
        (("measurements", 0, "forward_backward"), None, "step needs forward_backward"),
        (("measurements", 0, "case", "op"), "a/\nb", "op cannot be"),
        (("measurements", 0, "case", "shape"), [], "shape cannot be"),
        (("measurements", 0, "status"), "fine", "status: Input should be 'ok'"),
        (("measurements", 1, "status"), "ok", "there must be a timing"),
        (("format_version",), 99, "format version 99, and this rooftile reads 1: upgrade it"),
    ],
)
def test_a_bad_value_gets_one_line(write, capsys, path, value, message):
    assert main(["bench", "--show", str(write(changed(path, value)))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\xff\xfe", b"[" * 10**5], ids=lambda x: repr(x[:4]))
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "x.json").write_bytes(content)
    with pytest.raises(ValueError, match="not a rooftile benchmark file"):
        results.load(tmp_path / "x.json")
