"""A model's modules as a tree for display, with equal layers folded into one."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from runcast.trace.blocks import equal_blocks
from runcast.trace.summary import Figures, Summary, total, trace_of


@dataclass(frozen=True, slots=True)
class TreeNode:
    name: str
    class_name: str
    paths: tuple[str, ...]  # several, for folded layers and everything inside them
    figures: Figures  # summed over `paths`, children included
    children: tuple["TreeNode", ...]

    @property
    def title(self) -> str:
        """A number alone says little, so it comes with the class."""
        return f"{self.name} {self.class_name}" if self.name[:1].isdigit() else self.name


def module_tree(summary: Summary) -> TreeNode:
    """The model's tree, without the modules that have no parameters and do no work."""
    modules = _Modules(summary)
    return modules.node(modules.classes[""], [""])


class _Modules:
    """A model's modules, with the children of each and which of them are equal."""

    def __init__(self, summary: Summary) -> None:
        trace = trace_of(summary)
        self.classes, self._figures = trace.modules, summary.modules
        self._first_equal = {path: group.paths[0] for group in equal_blocks(trace) for path in group.paths}
        self._children: dict[str, list[str]] = defaultdict(list)
        for path in self.classes:
            if path and (self._figures[path].params or self._figures[path].calls):
                self._children[_parent(path, self.classes)].append(path)

    def node(self, name: str, paths: Sequence[str]) -> TreeNode:
        by_name: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for child in self._children[path]:
                by_name[child[len(path) :].removeprefix(".")].append(child)
        parts = [
            self.node(_folded_name(names), [path for each in names for path in by_name[each]])
            for names in self._folds({name: members[0] for name, members in by_name.items()})
        ]
        figures = total(self._figures[path] for path in paths)
        return TreeNode(name, self.classes[paths[0]], tuple(paths), figures, tuple(parts))

    def _folds(self, paths: Mapping[str, str]) -> list[list[str]]:
        """The names that fold into one row, given the path of each.

        Equal neighbours do. So do equal blocks with others between them, unless they are as plain as an activation.
        """
        folds: dict[Hashable, list[str]] = defaultdict(list)
        for number, (likeness, run) in enumerate(groupby(paths, lambda name: self._likeness(paths[name]))):
            names = list(run)
            is_block_with_parts = paths[names[0]] in self._first_equal and self._children[paths[names[0]]]
            folds[likeness if is_block_with_parts else number] += names
        return list(folds.values())

    def _likeness(self, path: str) -> Hashable:
        if path in self._first_equal:
            return self._first_equal[path]
        if path.rpartition(".")[2].isdecimal():  # in a list inside a block, as experts are
            return self.classes[path], self._figures[path].params, self._figures[path].macs
        return path


def _folded_name(names: Sequence[str]) -> str:
    """Such as "0..23", "0,2..22" for every other layer, or "0..28 (25)" for 25 that are not evenly spaced."""
    if len(names) == 1:
        return names[0]
    numbers = [int(name.rpartition(".")[2]) for name in names]
    strides = {later - earlier for earlier, later in pairwise(numbers)}
    if strides == {1}:
        return f"{names[0]}..{names[-1]}"
    if len(names) == 2:
        return ",".join(names)
    if len(strides) == 1:
        return f"{names[0]},{names[1]}..{names[-1]}"
    return f"{names[0]}..{names[-1]} ({len(names)})"


def _parent(path: str, known: Mapping[str, str]) -> str:
    parent = path.rpartition(".")[0]
    return parent if parent in known else _parent(parent, known)
