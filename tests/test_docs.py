"""The documentation's examples run, its links lead somewhere, and its reference is complete."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import rooftile
from rooftile.bench import results

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = [
    pytest.param(code, id=name)
    for name, text in PAGES.items()
    for code in re.findall(r"```python\n(.*?)```", text, re.S)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_trains(code):
    scope = {}
    exec(code, scope)
    tensors = [x for value in scope.values() for x in _trained(value)]
    assert tensors and all(x.grad.isfinite().all() for x in tensors)


def _trained(value):
    if isinstance(value, torch.nn.Module):
        return [x for x in value.parameters() if x.requires_grad]
    return [value] if isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf else []


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", PAGES[name]):
        file, _, anchor = link.partition("#")
        target = (ROOT / name).parent / file if file else ROOT / name
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link


def test_the_reference_has_every_public_name():
    modules = [name for name, x in vars(rooftile.nn).items() if isinstance(x, type) and x.__module__ == "rooftile.nn"]
    for name in {*rooftile.__all__, *modules} - {"nn"}:
        assert name.startswith("_") or f"`{name}`" in PAGES["docs/api.md"], name


def test_the_figures_are_the_result_files():
    report = runpy.run_path(str(ROOT / "tools/report.py"))
    ops, steps = results.load(report["RESULT"]), results.load(report["STEPS"])
    assert report["page"](ops, steps) == PAGES["docs/performance.md"]
