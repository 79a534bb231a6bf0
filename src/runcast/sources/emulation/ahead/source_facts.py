"""What can be read from a script's syntax: which of its names count, and which statements end a loop."""

import ast
import linecache
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache

CLOCK = r"\btime\b|elapsed|perf_counter|monotonic|\bnow\b"

_PLAIN_CALLS = {
    *("len", "range", "enumerate", "zip", "int", "float", "str", "ord", "chr", "min", "max", "abs", "sum", "tuple"),
    *("append", "extend", "add", "get", "items", "split", "strip", "lower", "join", "isinstance"),
}
_EVALUATES = re.compile(r"(^|_)(eval|evaluate|evaluation|val|validate|validation|test|predict)($|_)")
_MODELS = re.compile(r"model|net|^m$", re.IGNORECASE)
_STEPS_OPTIMIZER = re.compile(r"\.step$|optim\w*step\w*$|step\w*optim\w*$", re.IGNORECASE)
_STEPS_SOMETHING_ELSE = re.compile(r"sched|lr|prof|env|bar", re.IGNORECASE)
_STEPS_ENVIRONMENT = re.compile(r"(env|simulat|game|world)\w*(\[\w+\])?\.step$", re.IGNORECASE)
_MAY_UPDATE = re.compile(r"(^|_)(step|update|optimize|apply)", re.IGNORECASE)
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def name_of(node: ast.AST) -> str:
    """The last word of `step`, `self.step` or `state["step"]`. Empty for anything else."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else ""


def called_names(node: ast.AST) -> set[str]:
    return {name_of(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)}


def nodes_of(file: str) -> Iterator[ast.AST]:
    return ast.walk(ast.parse("".join(linecache.getlines(file))))


@cache
def evaluates_from(file: str, line: int) -> bool:
    """Whether the code from this line of a file on looks as if it evaluated a model."""
    candidates = (each for each in nodes_of(file) if isinstance(each, ast.Call | ast.With))
    return any(_evaluates(each) for each in candidates if each.lineno >= line)


@cache
def evaluates_by_the_clock(file: str) -> bool:
    """No skipping brings such an evaluation nearer."""
    timed = (each for each in nodes_of(file) if isinstance(each, ast.If) and re.search(CLOCK, ast.unparse(each.test)))
    return any(_evaluates(each) for test in timed for statement in test.body for each in ast.walk(statement))


def _evaluates(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(_EVALUATES.search(name_of(node.func)))
    without_gradients = isinstance(node, ast.With) and called_names(node.items[0]) & {"no_grad", "inference_mode"}
    return bool(without_gradients) and any(map(_MODELS.search, called_names(node)))


def has_a_threshold(test: ast.expr) -> bool:
    """Whether a test compares with a limit, as `step % 500 == 0 and step > warmup` does. 0 and 1 are no limits."""
    comparisons = (each for each in ast.walk(test) if isinstance(each, ast.Compare))
    limits = (each.comparators[0] for each in comparisons if isinstance(each.ops[0], _ORDERINGS))
    return any(getattr(limit, "value", None) not in (0, 1) for limit in limits)


def steps_an_environment(node: ast.AST) -> bool:
    return any(
        _STEPS_ENVIRONMENT.search(ast.unparse(each.func)) for each in ast.walk(node) if isinstance(each, ast.Call)
    )


def _steps_an_optimizer(node: ast.AST) -> bool:
    functions = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(_STEPS_OPTIMIZER.search(each) and not _STEPS_SOMETHING_ELSE.search(each) for each in functions)


def loops_before_an_update(node: ast.AST, later: Sequence[ast.stmt] = ()) -> Iterator[ast.stmt]:
    """The loops that step no optimizer, where the statements after them do."""
    for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
        for at, statement in enumerate(block if isinstance(block, list) else ()):
            following = (*block[at + 1 :], *later)  # type: ignore[index]
            is_loop = isinstance(statement, ast.For | ast.While)
            if is_loop and not _steps_an_optimizer(statement) and any(map(_updates_at_once, following)):
                yield statement
            is_plain_block = isinstance(statement, ast.If | ast.With | ast.Try)
            yield from loops_before_an_update(statement, following if is_plain_block else ())


def _updates_at_once(statement: ast.stmt) -> bool:
    """A definition, or another training loop, is no update of the gradients so far."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef) or "backward" in called_names(statement):
        return False
    return _steps_an_optimizer(statement)


def may_guard_an_update(statement: ast.If) -> bool:
    skips_the_rest = any(isinstance(each, ast.Continue) for each in ast.walk(statement))
    calls = (ast.unparse(each.func) for each in ast.walk(statement) if isinstance(each, ast.Call))
    names = (each.rpartition(".")[2] for each in calls if not _STEPS_SOMETHING_ELSE.search(each))
    return skips_the_rest or any(map(_MAY_UPDATE.search, names))


def only_shuffles_data(loop: ast.For | ast.While) -> bool:
    """Whether a loop can hold no step and change no model, so that probes would only slow it down."""
    stored = (each for each in ast.walk(loop) if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store))
    return called_names(loop) <= _PLAIN_CALLS and not any(stored)


def exits_within(node: ast.AST) -> bool:
    """Whether it may end the loop that holds it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Break | ast.Return):
            return True
        if isinstance(child, ast.Expr) and isinstance(child.value, ast.Call) and name_of(child.value.func) == "exit":
            return True
        if isinstance(child, ast.If | ast.With | ast.Try) and exits_within(child):
            return True
    return False


def made_from_itself(node: ast.AST) -> str:
    """The name that a statement such as `step += 1` or `batch = min(2 * batch, 512)` changes. Empty for any other."""
    if isinstance(node, ast.AugAssign):
        return name_of(node.target)
    if not isinstance(node, ast.Assign) or not (name := name_of(node.targets[0])):
        return ""
    sums = (each for each in ast.walk(node.value) if isinstance(each, ast.BinOp))
    return name if any(name in (name_of(each.left), name_of(each.right)) for each in sums) else ""


def counted_names(tree: ast.Module) -> dict[str, bool]:
    """The names that are made from their own last value, each with whether it only ever changes by addition."""
    counted: dict[str, bool] = {}
    for node in _statements(tree):
        if name := made_from_itself(node):
            counted[name] = counted.get(name, True) and _adds(node, name)
    return counted


def _adds(node: ast.stmt, name: str) -> bool:
    if isinstance(node, ast.AugAssign):
        return isinstance(node.op, ast.Add | ast.Sub)
    uses = (each for each in ast.walk(node) if isinstance(each, ast.BinOp) and name in map(name_of, ast.walk(each)))
    return all(isinstance(each.op, ast.Add | ast.Sub) for each in uses)


def restarted_names(tree: ast.Module, counted: Collection[str]) -> set[str]:
    """The counters that follow no schedule because they start again, as patience does at a better loss."""
    names: set[str] = set()
    for node in _conditional_statements(tree, in_loop=False, is_conditional=False):
        if isinstance(node, ast.Assign) and not made_from_itself(node):
            targets = (each for target in node.targets for each in ast.walk(target))
            names.update(name_of(each) for each in targets if isinstance(getattr(each, "ctx", None), ast.Store))
    choices = (each for each in _statements(tree) if isinstance(each, ast.Assign) and isinstance(each.value, ast.IfExp))
    names.update(made_from_itself(each) for each in choices if not _keeps_itself(each))
    return {name for name in names if name in counted or "best" in name}


def _keeps_itself(node: ast.Assign) -> bool:
    """Whether both sides of `a if test else b` build on the old value."""
    sides = (getattr(node.value, side) for side in ("body", "orelse"))
    return all(name_of(node.targets[0]) in map(name_of, ast.walk(side)) for side in sides)


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    return _conditional_statements(node, in_loop=False, is_conditional=True)


def _conditional_statements(node: ast.AST, *, in_loop: bool, is_conditional: bool) -> Iterator[ast.stmt]:
    """The statements under an `if` that lies in a loop or compares sizes. Setting up or resuming does neither."""
    if isinstance(node, ast.If) and not is_conditional:
        is_conditional = in_loop or any(isinstance(each, _ORDERINGS) for each in ast.walk(node.test))
    if isinstance(node, ast.For | ast.While):
        in_loop = True
    for child in ast.iter_child_nodes(node):
        if is_conditional and isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, ast.expr):
            yield from _conditional_statements(child, in_loop=in_loop, is_conditional=is_conditional)
