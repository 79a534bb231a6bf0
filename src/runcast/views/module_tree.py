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
    classes, figures = trace_of(summary).modules, summary.modules
    first_equal = {path: group.paths[0] for group in equal_blocks(trace_of(summary)) for path in group.paths}
    children: dict[str, list[str]] = defaultdict(list)
    for path in classes:
        if path and (figures[path].params or figures[path].calls):
            children[_parent(path, classes)].append(path)

    def likeness(path: str) -> Hashable:
        if path in first_equal:
            return first_equal[path]
        if path.rpartition(".")[2].isdecimal():  # in a list inside a block, as experts are
            return classes[path], figures[path].params, figures[path].macs
        return path

    def folds(firsts: Mapping[str, str]) -> list[list[str]]:
        """The names that fold, given the path of each: neighbours, and blocks with parts even if others part them."""
        groups: dict[Hashable, list[str]] = defaultdict(list)
        for number, (_, run) in enumerate(groupby(firsts, lambda name: likeness(firsts[name]))):
            names = list(run)
            path = firsts[names[0]]
            groups[first_equal[path] if path in first_equal and children[path] else number] += names
        return list(groups.values())

    def node(name: str, paths: Sequence[str]) -> TreeNode:
        by_name: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for child in children[path]:
                by_name[child[len(path) :].removeprefix(".")].append(child)
        parts = [
            node(_folded_name(names), [path for each in names for path in by_name[each]])
            for names in folds({name: members[0] for name, members in by_name.items()})
        ]
        return TreeNode(name, classes[paths[0]], tuple(paths), total(figures[path] for path in paths), tuple(parts))

    return node(classes[""], [""])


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
