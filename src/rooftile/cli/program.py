"""Run a user's program in this process, so that it sees what it would see under `python`."""

import builtins
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType
from typing import Any

from rooftile.cli.arguments import UsageError


def run_script(name: str, arguments: list[str]) -> None:
    """Run as `python NAME ARGUMENTS` would. `name` is a file, or a folder or zip archive with a `__main__.py`."""
    # Python makes the path absolute, and neither normalises it nor follows links.
    path = os.path.join(os.getcwd(), name)
    sys.argv = [name, *arguments]
    if finder := pkgutil.get_importer(path):
        if (spec := finder.find_spec("__main__")) is None:
            raise UsageError(f"{name} holds no __main__.py")
        # Python searches a folder or an archive even under PYTHONSAFEPATH.
        sys.path[: not sys.flags.safe_path] = [path]
        _run_spec(spec)
        return
    _search_first(os.path.dirname(os.path.realpath(path)))
    loader: Any = (SourcelessFileLoader if name.endswith(".pyc") else SourceFileLoader)("__main__", path)
    try:
        # For a source file, `get_code` would leave a cache, which Python does not do for a script.
        code = loader.get_code(None) if name.endswith(".pyc") else loader.source_to_code(loader.get_data(path), path)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    _run_as_main(code, __file__=path, __cached__=None, __loader__=loader)


def run_module(name: str, arguments: list[str]) -> None:
    """Run as `python -m NAME ARGUMENTS` would."""
    _search_first(os.getcwd())
    # This is what the module's packages see while they are imported.
    sys.argv = ["-m", *arguments]
    spec = _find_module(name)
    if spec.submodule_search_locations is not None:
        spec = _find_module(f"{name}.__main__")
    sys.argv[0] = str(spec.origin)
    _run_spec(spec)


def _find_module(name: str) -> ModuleSpec:
    package, dot, _ = name.rpartition(".")
    has_parent = not dot or _find_module(package).submodule_search_locations is not None
    if not (name and has_parent and (spec := importlib.util.find_spec(name))):
        raise UsageError(f"there is no module {name}")
    return spec


def _search_first(folder: str) -> None:
    """Put the folder first in `sys.path`, in place of the one that Python added for rooftile's own command."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _run_spec(spec: ModuleSpec) -> None:
    loader: Any = spec.loader
    names = {"__file__": spec.origin, "__cached__": spec.cached, "__package__": spec.parent, "__spec__": spec}
    _run_as_main(loader.get_code(spec.name), __loader__=loader, **names)


def _run_as_main(code: CodeType, **names: Any) -> None:
    # `runpy` would take the module away when its code ends, while threads and exit handlers may still pickle from it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(names, __builtins__=builtins, __annotations__={})
    exec(code, vars(main))
