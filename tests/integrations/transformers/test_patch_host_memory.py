"""`checkpoint="offload"` in a container, whose control groups are files that the test writes."""

import sys
from pathlib import Path

import pytest
from models import results, same, tiny

import rooftile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
LIMIT = 2**28


def version_1(folder, used, cached):
    files = {"limit_in_bytes": LIMIT, "usage_in_bytes": used, "stat": f"total_inactive_file {cached}\ntotal_rss 1"}
    groups = {"proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/pod/job\n0::/"}
    return groups | {f"sys/fs/cgroup/memory/{folder}/memory.{name}": text for name, text in files.items()}


def version_2(folder, used, cached):
    files = {"max": LIMIT, "current": used, "stat": f"anon 1\ninactive_file {cached}"}
    groups = {"proc/self/cgroup": "0::/pod/job", "sys/fs/cgroup/pod/job/memory.max": "max"}
    return groups | {f"sys/fs/cgroup/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Return a function that takes the cgroup files that the process is to find."""
    read_text = Path.read_text

    def redirected(path, *args, **kwargs):
        ours = str(path).startswith(("/proc/self/cgroup", "/sys/fs/cgroup"))
        return read_text(tmp_path / path.relative_to("/") if ours else path, *args, **kwargs)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(Path, "read_text", redirected)
    return write


@pytest.mark.parametrize("version", [version_1, version_2])
@pytest.mark.parametrize("folder", ["pod/job", "pod", "."], ids=["its own group", "an ancestor", "the mount"])
def test_a_step_raises_at_the_limit_unless_cached_files_fill_it(version, folder, container):
    model = tiny()
    expected = results(model)
    report = rooftile.patch(model, checkpoint="offload")
    container(version(folder, used=LIMIT - 100, cached=0))
    with pytest.raises(MemoryError, match="ran out of host memory"):
        results(model)
    container(version(folder, used=LIMIT - 100, cached=LIMIT // 2))
    same(results(model), expected)
    assert "offload" in {entry.note for entry in report.ran}
