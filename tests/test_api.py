"""What programs are written against. `data/api.txt` may gain lines and keywords, and must never lose or change one."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import rooftile
from rooftile.integrations.trainer import RooftileCallback
from rooftile.runtime import backends, profiles

PINNED = Path(__file__).parent / "data" / "api.txt"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def functions_and_records():
    for name in rooftile.__all__:
        value = getattr(rooftile, name)
        if dataclasses.is_dataclass(value):
            yield f"{name}: {', '.join(field.name for field in dataclasses.fields(value))}"
        elif callable(value):
            yield f"{name}{signature(value)}"
    yield f"Fp8Tensor.dequantize{signature(rooftile.Fp8Tensor.dequantize)}"
    yield f"PatchReport entry: {', '.join(rooftile.patch(rooftile.nn.RMSNorm(4)).skipped[0]._fields)}"


def modules():
    for name, kind in vars(rooftile.nn).items():
        if isinstance(kind, type) and kind.__module__ == "rooftile.nn" and not name.startswith("_"):
            parameters = inspect.signature(kind).parameters.values()
            sizes = [4 for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
            state = {key: tuple(x.shape) for key, x in kind(*sizes).state_dict().items()}
            yield f"nn.{name}{signature(kind)} is called with {signature(kind.forward)} and stores {state}"
    yield f"integrations.trainer.RooftileCallback{signature(RooftileCallback)}"
    yield f"optim.AdamW{signature(rooftile.optim.AdamW)}"
    yield f"nn.Fp8Linear.from_linear{signature(rooftile.nn.Fp8Linear.from_linear)}"


def commands():
    for name in "run", "compare", "bench", "check", "info":
        parser = argparse.ArgumentParser(f"rooftile {name}", add_help=False)
        importlib.import_module(f"rooftile.cli.{name}").configure(parser)
        words = [(action.option_strings or [action.metavar])[0] for action in parser._actions]
        yield " ".join([parser.prog, *words])


def settings():
    source = "".join(path.read_text() for path in Path(rooftile.__file__).parent.rglob("*.py"))
    yield f"variables: {', '.join(sorted(set(re.findall('ROOFTILE_[A-Z]+', source))))}"
    yield f"back ends: {', '.join(backends.BACKENDS)}"
    yield f"profiles: {', '.join(profiles.PROFILES)}"


def described():
    return [*functions_and_records(), *modules(), *commands(), *settings()]


def test_nothing_public_has_changed():
    assert described() == PINNED.read_text().splitlines()
