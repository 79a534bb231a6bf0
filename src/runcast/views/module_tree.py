"""A model's modules as a tree for display, with runs of identical layers folded into one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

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
    """Modules with no parameters and no work are left out."""
    classes, figures = trace_of(summary).modules, summary.modules
    groups = equal_blocks(trace_of(summary))
    group_of = {path: number for number, group in enumerate(groups) for path in group.paths}
    children: dict[str, list[str]] = defaultdict(list)
    for path in classes:
        if path and (figures[path].params or figures[path].calls):
            children[_parent(path, classes)].append(path)

    def node(name: str, paths: Sequence[str]) -> TreeNode:
        by_name: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for child in children[path]:
                by_name[child[len(path) :].removeprefix(".")].append(child)

        def likeness(name: str) -> object:
            first = by_name[name][0]
            if first in group_of:
                return group_of[first]
            if name.isdigit():  # a list inside a block, such as its experts
                return classes[first], figures[first].params, figures[first].macs
            return name

        runs = [list(run) for _, run in groupby(by_name, likeness)]
        parts = [
            node(run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}", [path for each in run for path in by_name[each]])
            for run in runs
        ]
        return TreeNode(name, classes[paths[0]], tuple(paths), total(figures[path] for path in paths), tuple(parts))

    return node(classes[""], [""])


def _parent(path: str, known: Mapping[str, str]) -> str:
    parent = path.rpartition(".")[0]
    return parent if parent in known else _parent(parent, known)
