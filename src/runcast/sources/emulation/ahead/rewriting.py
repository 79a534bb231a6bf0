"""Putting probes into the user's own code as it is loaded. Its files, its lines and what it computes stay the same.

for batch in loader:          for batch in probes.loop(0, loader):
    if step % 500 == 0:           if probes.left(0, step) % probes.right(0, 500) == probes.remainder(0, 0):
"""

import ast
import re
import runpy
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.ahead.probes import Condition, CounterUpdate, LoopSite
from runcast.sources.emulation.ahead.source_facts import (
    CLOCK,
    called_names,
    counted_names,
    exits_within,
    has_a_threshold,
    loops_before_an_update,
    made_from_itself,
    may_guard_an_update,
    name_of,
    only_shuffles_data,
    restarted_names,
    steps_an_environment,
)
from runcast.sources.emulation.patching import around, assign
from runcast.sources.emulation.user_code import UserCode

_PROBES = "__runcast__"
_MAY_TRAIN = re.compile(rb"backward|steps?\b|epoch|\btrain\w*\(|\biter_|no_grad|inference_mode")
_COMPILES_BYTECODE = re.compile(rb"\b(numba|taichi)\b")
_UNSCHEDULED = re.compile(f"{CLOCK}|early|patience|converge", re.IGNORECASE)
_RESIZES = re.compile(r"\.(pop|popleft|clear|append)\(|\bdel | = ")
_SIGNS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "==", ast.In: "in"}


def rewrite_on_load(code: UserCode) -> None:
    @around(SourceFileLoader, "get_code")
    def get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
        if code.name_of(loader.path) and _MAY_TRAIN.search(source := loader.get_data(loader.path)):
            return compile_with_probes(source, loader.path)
        return original(loader, name)

    assign(runpy, compile=compile_with_probes)


def compile_with_probes(source: bytes, path: str, *_: Any) -> CodeType:
    tree = ast.parse(source, path)
    if not _COMPILES_BYTECODE.search(source):
        try:
            _Rewriter(path, tree).visit(tree)
        except RecursionError:  # the compiler takes longer expressions than a visitor does
            return compile(source, path, "exec", dont_inherit=True)
        first = 0 if ast.get_docstring(tree) is None else 1
        while first < len(tree.body) and getattr(tree.body[first], "module", None) == "__future__":
            first += 1
        tree.body.insert(first, ast.Import([ast.alias(probes.__name__, _PROBES)]))
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


def _probe(name: str, place: ast.AST, *args: ast.expr | int | str) -> ast.expr:
    function = ast.Attribute(ast.Name(_PROBES, ast.Load()), name, ast.Load())
    values = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in args]
    return ast.copy_location(ast.Call(function, values, []), place)


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or (
        isinstance(node, ast.Constant) and not isinstance(node.value, int | float)
    )


def _is_read(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Load)


def _is_modulo(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and not _is_text(node.left)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str, tree: ast.Module) -> None:
        self._path = path
        counted = counted_names(tree)
        self._restarted = restarted_names(tree, counted)
        self._counters = {name: is_linear for name, is_linear in counted.items() if name not in self._restarted}
        probes.COUNTED_NAMES[path] = self._counters
        self._read_names = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and _is_read(each)}
        self._before_an_update = {each.lineno for each in loops_before_an_update(tree)}
        self._loops: list[LoopSite] = []
        self._own_tests: list[ast.If] = []  # of `while` loops
        self._exits: dict[str, ast.If] = {}  # of the innermost loop, by the flag that they test
        self._tested: ast.If | None = None  # whose test is being rewritten

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        return node

    visit_Assert = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _leave_alone

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any("jit" in ast.unparse(each) for each in node.decorator_list):
            return node
        outer, self._loops = self._loops, []
        self.generic_visit(node)
        self._loops = outer
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        if only_shuffles_data(node):
            return node
        if _only_feeds_another_loop(node):
            return self.generic_visit(node)
        targets = {each.id for each in ast.walk(node.target) if isinstance(each, ast.Name)}
        number = self._follow(node, reads_its_item=not targets.isdisjoint(self._read_names))
        node.iter = _probe("loop", node.iter, number, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        if only_shuffles_data(node):
            return node
        if node.orelse or _only_feeds_another_loop(node):
            return self.generic_visit(node)
        test = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), node.test)
        self._own_tests.append(test)
        body = node.body if isinstance(node.test, ast.Constant) and node.test.value else [test, *node.body]
        loop = ast.For(ast.Name("__runcast_iteration__", ast.Store()), ast.Constant(None), body, [])
        loop.iter = _probe("iterations", node.test, self._follow(ast.copy_location(loop, node), reads_its_item=False))
        return loop

    def _follow(self, loop: ast.For, *, reads_its_item: bool) -> int:
        site = LoopSite(
            self._path,
            loop.lineno,
            loop.end_lineno or 0,
            reads_its_item,
            acts="step" in called_names(loop),
            simulates=steps_an_environment(loop),
            precedes_update=loop.lineno in self._before_an_update,
        )
        number = len(probes.LOOPS)
        probes.LOOPS.append(site)
        self._loops.append(site)
        exits = (each for each in loop.body if isinstance(each, ast.If) and exits_within(each))
        outer_exits, self._exits = (
            self._exits,
            {each.test.id: each for each in exits if isinstance(each.test, ast.Name)},
        )
        self.generic_visit(loop)
        self._loops.pop()
        self._exits = outer_exits
        return number

    def visit_If(self, node: ast.If) -> ast.AST:
        test, self._tested = node.test, node
        is_scheduled = not (self._may_leave() and _UNSCHEDULED.search(ast.unparse(test)))
        test = self.visit(test)
        if self._may_leave():
            test = _probe("after_test", test, _probe("before_test", test), test, is_scheduled)
        self._tested, node.test = None, ast.Constant(None)
        self.generic_visit(node)
        node.test = test
        return node

    def _may_leave(self) -> bool:
        return bool(self._loops) and self._tested is not None and exits_within(self._tested)

    def _condition(self, operator: str, one: ast.expr, other: ast.expr) -> int:
        names = {name_of(each) for side in (one, other) for each in ast.walk(side)}
        guarded = ast.walk(self._tested) if self._tested is not None and operator == "%" else ()
        condition = Condition(
            operator,
            literals=(isinstance(one, ast.Constant), isinstance(other, ast.Constant)),
            is_scheduled=self._restarted.isdisjoint(names) and not any(map(_UNSCHEDULED.search, names)),
            leaves=self._loops[-1] if self._may_leave() and operator not in ("%", "cap") else None,
            comes_first=self._tested in self._own_tests,
            reads_a_counter=not names.isdisjoint(self._counters),
            may_start_late=self._tested is not None and operator == "%" and has_a_threshold(self._tested.test),
            accumulates=any(made_from_itself(each) for each in guarded),
            may_bring_update=operator == "%" and self._tested is not None and may_guard_an_update(self._tested),
        )
        probes.CONDITIONS.append(condition)
        return len(probes.CONDITIONS) - 1

    def _watched(self, operator: str, one: ast.expr, other: ast.expr) -> tuple[ast.expr, ast.expr]:
        number = self._condition(operator, one, other)
        if self._tested is not None and operator != "%":
            self._watch_length(number, one, self._tested)
        return _probe("left", one, number, one), _probe(
            "members" if operator == "in" else "right", other, number, other
        )

    def _watch_length(self, number: int, side: ast.expr, statement: ast.If) -> None:
        """Adds a probe to a test that limits a length, as in `if len(queue) > 50: queue.pop(0)`."""
        is_length = isinstance(side, ast.Call) and name_of(side.func) == "len" and len(side.args) == 1
        if isinstance(side, ast.Call) and is_length and _RESIZES.search(ast.unparse(statement)):
            side.args[0] = _probe("measured", side, number, side.args[0])

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if _is_modulo(node.left) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            node.left = self.visit(node.left)
            if self._tested is None:  # as in `is_accumulating = iteration % accumulation != 0`
                probes.CONDITIONS[-1] = probes.CONDITIONS[-1]._replace(may_bring_update=True)
            node.comparators[0] = _probe("remainder", node, len(probes.CONDITIONS) - 1, node.comparators[0])
            return node
        self.generic_visit(node)
        sides = [node.left, *node.comparators]
        for at, operator in enumerate(node.ops):
            if type(operator) in _SIGNS and not any(map(_is_text, sides[at : at + 2])):
                sides[at : at + 2] = self._watched(_SIGNS[type(operator)], sides[at], sides[at + 1])
        node.left, *node.comparators = sides
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if _is_modulo(node):
            node.left, node.right = self._watched("%", node.left, node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_cap = isinstance(node.func, ast.Name) and node.func.id in ("min", "max") and len(node.args) == 2
        if is_cap and not any(isinstance(each, ast.Starred) for each in node.args):
            node.args = list(self._watched("cap", *node.args))
        return node

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        after = list(self._after_update(node, node.targets[0]))
        if isinstance(node.value, ast.Compare | ast.BoolOp) and self._tested is None:  # as in `is_last = step == steps`
            self._tested = self._exits.get(name_of(node.targets[0]))
        self.generic_visit(node)
        self._tested = None
        if isinstance(node.value, ast.Subscript) and name_of(node.value.value) == name_of(node.targets[0]):
            self._watch_trimming(node.value, "lower")
        return [node, *after]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        after = list(self._after_update(node, node.target))
        self.generic_visit(node)
        return [node, *after]

    def visit_Delete(self, node: ast.Delete) -> ast.AST:
        if isinstance(node.targets[0], ast.Subscript):
            self._watch_trimming(node.targets[0], "upper")
        return node

    def _watch_trimming(self, part: ast.Subscript, end: str) -> None:
        """Adds probes to a slice that limits a length, as in `queue = queue[-50:]` and `del queue[:-50]`."""
        limit = getattr(part.slice, end, None)
        if isinstance(limit, ast.UnaryOp) and isinstance(limit.op, ast.USub):
            number = self._condition(">", part.value, limit.operand)
            part.value = _probe("measured", part, number, part.value)
            limit.operand = _probe("right", limit, number, limit.operand)

    def _after_update(self, node: ast.stmt, target: ast.expr) -> Iterator[ast.stmt]:
        """Variables are found in their frames. The object that holds any other counter has to be noted."""
        name = name_of(target)
        if not isinstance(target, ast.Attribute | ast.Subscript) or name not in self._counters or name.startswith("__"):
            return
        is_plain = all(isinstance(each, ast.Name | ast.Attribute | ast.Load) for each in ast.walk(target.value))
        if is_plain and made_from_itself(node):
            value = ast.parse(ast.unparse(target), mode="eval").body
            for each in ast.walk(value):
                ast.copy_location(each, node)
            probes.UPDATES.append(CounterUpdate(self._counters[name], isinstance(target, ast.Subscript)))
            call = _probe("counted", node, len(probes.UPDATES) - 1, target.value, name, value)
            yield ast.copy_location(ast.Expr(call), node)


def _only_feeds_another_loop(loop: ast.For | ast.While) -> bool:
    yields = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(loop))
    return yields and "backward" not in called_names(loop)
