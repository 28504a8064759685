"""Everything that looks inside a Python function, or rebuilds one with other globals or another closure."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any

from rooftile.integrations.transformers.rule import Unsuited

_EITHER_MAKER = r"\w*causal_mask if .* else \w*causal_mask"


def captured(function: Any) -> dict[str, Any]:
    """The variables in a function's closure."""
    if not inspect.isfunction(function):
        return {}
    return dict(zip(function.__code__.co_freevars, (c.cell_contents for c in function.__closure__ or ()), strict=True))


def names_in(function: Any) -> frozenset[str]:
    """The globals and attributes that a function names, not counting its decorators' code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frozenset() if code is None else _names(code)


@cache
def _names(code: CodeType) -> frozenset[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names(constant)
    return frozenset(names)


def keys_in(function: Any) -> set[str]:
    """The strings that a function might look up in its keywords."""
    return {x for x in inspect.unwrap(function).__code__.co_consts if isinstance(x, str) and x.isidentifier()}


@cache
def only_hands_on(kind: type, function: Any, parameter: str) -> bool:
    """Whether a method does nothing with a parameter, if it has it, but pass it to its children or to attention."""
    if parameter not in inspect.signature(function).parameters:
        return True
    tree = _syntax_of(function)
    if tree is None:
        return False
    calls = [x for x in ast.walk(tree) if isinstance(x, ast.Call)]
    callees = {x: ast.unparse(x.func) for x in calls}
    children = [x for x, name in callees.items() if name.startswith("self.") and not hasattr(kind, name[5:])]
    trusted = children + [x for x, name in callees.items() if name == "attention_interface"]
    passed = {value for call in trusted for value in (*call.args, *(keyword.value for keyword in call.keywords))}
    return all(x in passed for x in ast.walk(tree) if isinstance(x, ast.Name) and x.id == parameter)


@cache
def only_makes_masks(function: Any) -> bool:
    """Whether a decoder's forward takes an `attention_mask`, and uses it only to make its causal masks."""
    nodes = list(ast.walk(tree)) if (tree := _syntax_of(function)) else []
    # A model with an optional window first picks one of two makers, and calls that by another name.
    picks = [x for x in nodes if isinstance(x, ast.Assign) and re.fullmatch(_EITHER_MAKER, ast.unparse(x.value))]
    harmless = "|".join([".*causal_mask", "isinstance", *(re.escape(ast.unparse(x.targets[0])) for x in picks)])
    calls = [x for x in nodes if isinstance(x, ast.Call) and re.fullmatch(harmless, ast.unparse(x.func))]
    # With several kinds of layer, the arguments are first put in a dictionary.
    passed = {x for whole in calls + [x for x in nodes if isinstance(x, ast.Dict)] for x in ast.walk(whole)}
    uses = {x for x in nodes if isinstance(x, ast.Name) and x.id == "attention_mask"}
    return bool(uses) and uses <= passed


@cache
def computes_with_masks(function: Any) -> bool:
    """Whether a method treats a causal mask that it has made as a tensor."""
    nodes = list(ast.walk(tree)) if (tree := _syntax_of(function)) else []
    made = [x for x in nodes if isinstance(x, ast.Assign) and re.search(r"causal_mask\(", ast.unparse(x.value))]
    born = {x.id: x.lineno for assignment in made for x in assignment.targets if isinstance(x, ast.Name)}
    masks = {x for x in nodes if isinstance(x, ast.Name) and x.lineno > born.get(x.id, x.lineno)}
    masks -= {x for assignment in made for x in ast.walk(assignment)}
    calls = [x for x in nodes if isinstance(x, ast.Call) and ast.unparse(x.func).startswith("torch.")]
    # `get` takes one from a dictionary of masks.
    owners = [x.value for x in nodes if isinstance(x, ast.Attribute) and x.attr != "get"]
    return not masks.isdisjoint([*owners, *(x for call in calls for x in ast.walk(call))])


@cache
def called_on_input(function: Any) -> tuple[str, list[str]]:
    """A method's first parameter, and the attributes of `self` that it is sure to call on just that, in order."""
    name, tree = [*inspect.signature(function).parameters, ""][1], _syntax_of(function)
    called: list[str] = []
    for statement in tree.body if isinstance(tree, ast.FunctionDef) else ():
        nodes = list(ast.walk(statement))
        if not any(isinstance(x, ast.stmt | ast.IfExp | ast.BoolOp | ast.Lambda) for x in nodes[1:]):
            calls = sorted((x for x in nodes if isinstance(x, ast.Call)), key=lambda x: (x.lineno, x.col_offset))
            called += [found[1] for x in calls if (found := re.fullmatch(rf"self\.(\w+)\({name}\)", ast.unparse(x)))]
        rebinds = any(isinstance(x, ast.Name) and x.id == name and isinstance(x.ctx, ast.Store) for x in nodes)
        if rebinds or any(isinstance(x, ast.Return) for x in nodes):
            break
    return name, list(dict.fromkeys(called))


def _syntax_of(function: Any) -> ast.stmt | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return None


def strings_in(function: Any) -> set[str]:
    """The names that a function might pass to `getattr` or `hasattr`."""
    constants = inspect.unwrap(function).__code__.co_consts if names_in(function) & {"getattr", "hasattr"} else ()
    return {x for x in constants if isinstance(x, str) and x.isidentifier()}


def globals_of(function: Any) -> dict[str, Any]:
    return getattr(inspect.unwrap(function), "__globals__", {})


class Rebound:
    """What `make` turns a class's forward into. Such a function cannot be pickled, so it is made again."""

    def __init__(self, kind: Any, make: Any) -> None:
        self.kind, self.make, self.forward = kind, make, make(kind.forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rebound, (self.kind, self.make)


def with_globals(function: Any, replacements: dict[str, Any]) -> Any:
    """A copy of a decorated function, for which some globals have other values."""

    def rebind(innermost: Any) -> Any:
        # Given a module's `__name__`, torch.compile would look the globals up in that module.
        scope = {name: x for name, x in innermost.__globals__.items() if name != "__name__"}
        return _rebuilt(innermost, scope | replacements, innermost.__closure__)

    return under_decorators(function, rebind)


def under_decorators(function: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a decorated function, whose decorators call `change(innermost)` in place of the innermost function."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return change(function)
    cells = getattr(function, "__closure__", None) or ()
    if not any(cell.cell_contents is inner for cell in cells):
        raise Unsuited("a decorator hides its forward")
    cells = tuple(CellType(under_decorators(inner, change)) if c.cell_contents is inner else c for c in cells)
    return _rebuilt(function, function.__globals__, cells)


def _rebuilt(function: Any, scope: dict[str, Any], cells: tuple[CellType, ...] | None) -> Any:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
