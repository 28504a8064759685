"""A pytest plugin that finishes the suite over several runs, for a GPU that is lent by the minute.

    PYTHONPATH=tools/gpu pytest -p resume --verdicts=verdicts.txt -n 8

Each verdict is added to the file as it comes, so a run that is cut off loses nothing. The next run leaves out what has
passed or been skipped, and begins with what has failed. Delete the lines of tests whose code has changed.
"""

from pathlib import Path

import pytest


class Verdicts:
    def __init__(self, path, in_worker):
        self.path, self.in_worker = path, in_worker

    # This hook runs first, because xdist's then adds each test's group to its name.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        last = {name: verdict for verdict, _, name in (line.partition(" ") for line in lines)}
        items[:] = [item for item in items if last.get(item.nodeid) not in ("passed", "skipped")]
        items.sort(key=lambda item: item.nodeid not in last)

    def pytest_runtest_logreport(self, report):
        # Under xdist, the controller hears of every test too.
        if not self.in_worker and (report.when == "call" or not report.passed):
            with self.path.open("a") as file:
                file.write(f"{report.outcome} {report.nodeid.partition('@')[0]}\n")
                file.writelines(f"#   {line}\n" for line in report.longreprtext.splitlines() if report.failed)


def pytest_addoption(parser):
    parser.addoption("--verdicts", type=Path, default="verdicts.txt", help="default: %(default)s")


def pytest_configure(config):
    config.pluginmanager.register(Verdicts(config.getoption("--verdicts"), hasattr(config, "workerinput")))
