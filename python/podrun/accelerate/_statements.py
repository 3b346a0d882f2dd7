"""Tells how a statement in a loop changes a variable from its old value."""

import ast
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeGuard

from podrun._exact.loop_code import derived, of_comprehensions, places_in
from podrun._exact.statements import FEEDS

GATHER = re.compile(r"\.(gather|gather_for_metrics|reduce)\(")
_IN_PLACE = re.compile(
    r"appendleft|insert|setdefault|pop|discard|remove|(add|sub|mul|div|lerp|put|index_\w+|scatter\w*)_"
)
_REDUCTION = re.compile(r"\b(mean|sum|item|std)\(|\.(max|min)\(\)")
_PASSES_ON = re.compile(r"\b(float|int|tensor|as_tensor|gather|gather_for_metrics|reduce)$")
_MODULES = ("torch", "np", "numpy")


class Update(NamedTuple):
    target: ast.expr
    kind: Literal["sum", "list", "update", "item", "other"]
    terms: list[ast.expr]


def update_in(statement: ast.AST) -> Update | None:
    match statement:
        case ast.AugAssign(target, operation, term):
            return Update(target, "sum" if isinstance(operation, ast.Add) else "other", [term])
        case ast.Assign([target], ast.BinOp(left, ast.Add(), term)) if _is_same(left, target):
            return Update(target, "sum", [term])
        case ast.Assign() if is_move(statement):
            return None
        case ast.Assign([target], value):
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            # A comprehension has variables of its own.
            names = {*places_in(value), *_asked_for(value)} - {*places_in(value, use=ast.Store)}
            if read := [one for one in parts if ast.unparse(one) in names]:
                return Update(read[0], "other", [value])
            if isinstance(target, ast.Subscript):
                return Update(target, "item", [value])
        case ast.Delete([ast.Subscript(target, key)]):
            return Update(target, "other", [key])
        case ast.Expr(ast.Call(ast.Attribute(target, method), given, named)):
            terms = [*given, *(one.value for one in named)]
            if method in ("append", "extend") and len(terms) == 1:
                return Update(target, "list", terms)
            if method == "add_" and len(terms) == 1:
                return Update(target, "sum", terms)
            if method in FEEDS:
                return Update(target, "update", terms)
            if _IN_PLACE.fullmatch(method):
                return Update(target, "other", terms)
    return None


def _asked_for(value: ast.expr) -> Iterator[str]:
    """Yields the places that it reads with a default."""
    for one in ast.walk(value):
        match one:
            case ast.Call(ast.Attribute(holder, "get"), [key, *_]):
                yield ast.unparse(ast.Subscript(holder, key))
            case ast.Call(ast.Name("getattr"), [holder, ast.Constant(name), *_]):
                yield f"{ast.unparse(holder)}.{name!s}"


def is_move(one: ast.Assign) -> bool:
    match one:
        case ast.Assign([target], ast.Call(ast.Attribute(old, "to" | "type_as"))):
            return _is_same(old, target)
    return False


def assignments_in(tree: ast.AST) -> Iterator[ast.Assign | ast.For]:
    """It takes `a, b = c, d` as two."""
    for one in ast.walk(tree):
        match one:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs = zip(targets, values, strict=True)
                yield from (ast.Assign([to], value, lineno=one.lineno) for to, value in pairs)
            case ast.Assign() | ast.For():
                yield one


def follows(terms: list[ast.expr], pattern: re.Pattern[str], loop: ast.stmt) -> bool:
    """Whether `pattern` is in them, or in an assignment in the loop that they depend on."""
    assignments = [*assignments_in(loop)]
    plain = (one for one in assignments if isinstance(one, ast.Assign))
    sources = (one.targets for one in plain if pattern.search(ast.unparse(one.value)))
    names = derived({it for one in sources for it in places_in(*one)}, assignments)
    texts = map(ast.unparse, terms)
    return any(map(pattern.search, texts)) or not names.isdisjoint(places_in(*terms))


def are_gathered_samples(terms: list[ast.expr], loop: ast.stmt) -> bool:
    return follows(terms, GATHER, loop) and not follows(terms, _REDUCTION, loop)


def keeps_gathered(terms: list[ast.expr], loop: ast.stmt) -> bool:
    """Whether any has gathered samples or their sum, and no mean over the processes."""
    assignments = [one for one in assignments_in(loop) if isinstance(one, ast.Assign)]

    def has_samples(term: ast.expr) -> bool:
        sources = (
            one.value
            for one in assignments
            if not derived({*places_in(*one.targets)}, assignments).isdisjoint(places_in(term))
        )
        parts = (it for tree in (term, *sources) for it in ast.walk(tree))
        steps = (one for one in parts if isinstance(one, ast.Call | ast.BinOp))
        done = {_operation(one) for one in steps if follows([one], GATHER, loop)}
        return done.isdisjoint(("mean", "std")) and not ("Div" in done and done & {"sum", "reduce"})

    return any(follows([one], GATHER, loop) and has_samples(one) for one in terms)


def _operation(one: ast.Call | ast.BinOp) -> str:
    if isinstance(one, ast.BinOp):
        return type(one.op).__name__
    return "mean" if "'mean'" in ast.unparse(one) else ast.unparse(one.func).rpartition(".")[2]


def grows_with_batch(term: ast.expr, loop: ast.stmt) -> bool:
    """Whether it is a count or a sum over the samples, and no mean."""
    assignments = [one for one in assignments_in(loop) if isinstance(one, ast.Assign)]
    assignments.sort(key=lambda one: one.lineno)

    def grows(one: ast.expr) -> bool:
        match one:
            case ast.BinOp(left, ast.Div(), right):
                return grows(left) and not grows(right)
            case ast.BinOp(left, _, right):
                return grows(left) or grows(right)
            case ast.Subscript(
                ast.Attribute(_, "shape") | ast.Call(ast.Attribute(_, "size")), axis
            ) | ast.Call(ast.Attribute(_, "size"), [axis]):
                return ast.unparse(axis) == "0"
            case ast.Call(ast.Name("len" | "sum")):
                return True
            case ast.Call(ast.Attribute(holder, "sum"), given, named):
                axes = given[ast.unparse(holder) in _MODULES :] + [it.value for it in named]
                return not axes or ast.unparse(axes[0]) == "0"
            case ast.Attribute(_, "shape") | ast.Call(
                ast.Attribute(_, "size" | "numel" | "bincount" | "count_nonzero")
            ):
                return True
            case ast.Call(function, [first, *_]) if _PASSES_ON.search(ast.unparse(function)):
                return grows(first)
            case ast.Call(_, _, named) if any(ast.unparse(it.value) == "'sum'" for it in named):
                return True
            case (
                ast.Call(ast.Attribute(holder)) | ast.NamedExpr(_, holder) | ast.UnaryOp(_, holder)
            ):
                return grows(holder)
            case ast.Name() | ast.Attribute() | ast.Subscript():
                name = ast.unparse(one)
                above = (it for it in assignments if _is_above(it.value, one))
                own = [it for it in above if name in map(_first_of, it.targets)]
                return grows(own[-1].value) if own else name.endswith("batch_size")
        return False

    return grows(term)


def _first_of(target: ast.expr) -> str:
    """Such as the `size` of `size, width = inputs.shape`."""
    return ast.unparse(target.elts[0] if isinstance(target, ast.Tuple) else target)


def _is_above(first: ast.expr, second: ast.expr) -> bool:
    return (first.end_lineno or 0, first.end_col_offset or 0) <= (second.lineno, second.col_offset)


def is_made_anew(target: ast.expr, loop: ast.stmt, statement: ast.stmt | ast.expr) -> bool:
    """Whether each turn assigns it above, as it does the `loss` in `loss += penalty`."""
    above = [one for one in ast.walk(loop) if getattr(one, "lineno", 0) < statement.lineno]
    carried = {id(update.target) for update in map(update_in, above) if update}
    resets = (it for one in above if isinstance(one, ast.If) for it in _resets_in(one, statement))
    carried |= {*map(id, resets)}
    stores = (one for one in above if type(getattr(one, "ctx", None)) is ast.Store)
    names = {ast.unparse(one) for one in stores if id(one) not in carried}
    return any(re.match(rf"{re.escape(one)}($|[.\[])", ast.unparse(target)) for one in names)


def _resets_in(one: ast.If, statement: ast.stmt | ast.expr) -> Iterator[ast.expr]:
    """Such as in `if rows is None: rows = []`, which only some turns run."""
    if not one.orelse and statement.lineno > (one.end_lineno or 0):
        for it in (it for it in one.body if isinstance(it, ast.Assign)):
            is_tested = ast.unparse(it.targets[0]) in places_in(one.test)
            yield from it.targets if is_tested or not places_in(it.value) else ()


def stored_by(one: ast.Assign) -> list[ast.expr]:
    parts = (it for target in one.targets for it in ast.walk(target) if isinstance(it, ast.expr))
    return [it for it in parts if type(getattr(it, "ctx", None)) is ast.Store]


def keys_of(target: ast.expr) -> list[ast.expr]:
    return [one.slice for one in ast.walk(target) if isinstance(one, ast.Subscript)]


def is_item(target: ast.expr) -> TypeGuard[ast.Subscript]:
    """Whether its key may change from turn to turn."""
    return isinstance(target, ast.Subscript) and not is_fixed(target)


def reads_of(name: str, tree: ast.AST, target: ast.expr) -> Iterator[ast.expr]:
    """Leaves out those in `target`, and the variables of comprehensions."""
    if name not in of_comprehensions(tree):
        own = {*map(id, ast.walk(target))}
        for one in ast.walk(tree):
            is_load = isinstance(one, ast.expr) and type(getattr(one, "ctx", None)) is ast.Load
            if is_load and id(one) not in own and ast.unparse(one) == name:
                assert isinstance(one, ast.expr)
                yield one


def is_bounded(loop: ast.AST) -> TypeGuard[ast.For]:
    """Whether its header limits the number of its turns."""
    return isinstance(loop, ast.For) and bool(
        re.search(r"(range|islice)\(", ast.unparse(loop.iter))
    )


def is_fixed(target: ast.expr) -> bool:
    """Whether it is the same place in each turn."""
    match target:
        case ast.Attribute(holder) | ast.Subscript(holder, ast.Constant()):
            return is_fixed(holder)
    return isinstance(target, ast.Name)


def _is_same(first: ast.expr, second: ast.expr) -> bool:
    return ast.unparse(first) == ast.unparse(second)
