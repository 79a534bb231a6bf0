"""What a script did itself: its collectives, its streams and the regions that it gave to torch.compile."""

from collections.abc import Iterator

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Graph, Node
from runcast.runtimes.kernels import Collective, Exchange
from runcast.runtimes.passes.fusion import fuse_compiled

# A ring passes as many bytes over each link for these as for the collective that prices them.
_PRICED_AS: dict[str, Exchange] = {
    **{"broadcast": "all_gather", "gather": "all_gather"},
    **{"reduce": "reduce_scatter", "scatter": "reduce_scatter"},
}
_SHARDING = ("all_gather", "reduce_scatter")
_PACKS, _UNPACKS = ("_foreach_copy", "copy", "_to_copy", "_chunk_cat", "cat", "div"), "split_with_sizes_copy"


def price_collectives(graph: Graph, context: Context) -> None:
    for node in graph.nodes:
        if node.family == "collective":
            args, size_bytes = node.facts.call.args, max(sum(node.facts.input_bytes), sum(node.facts.output_bytes))
            kind = _PRICED_AS.get(args["kind"], args["kind"])
            node.kernels = (Collective(kind, size_bytes, args.get("ranks", 1), stride=args.get("stride", 1)),)


def fold_packing(graph: Graph, context: Context) -> None:
    """The figures for sharded training were fitted on whole FSDP runs, with its copies as a part of its collectives."""
    exchanges = (node for node in graph.nodes if node.family == "collective" and node.reads)
    flat = (node for node in exchanges if len(node.facts.inputs[0].shape) == 1)
    packed = {index for node in flat if node.op.call.args["kind"] in _SHARDING for index in node.reads + node.op.writes}
    for node in graph.nodes if packed else ():
        name = node.op.call.name
        if (name in _PACKS and not packed.isdisjoint(node.op.writes)) or (name == _UNPACKS and node.reads[0] in packed):
            node.kernels = ()


def compile_regions(graph: Graph, context: Context) -> None:
    if context.target.runtime.compiled or not any(node.op.compiled for node in graph.nodes):
        return
    fuse_compiled(graph, lambda node: node.op.compiled)
    for node in graph.nodes:
        node.compiled = node.op.compiled and node.family != "collective"


def overlap_collectives(graph: Graph, context: Context) -> None:
    """Those whose spans overlap share the link, so they form one run."""
    run = Background([], -1)
    for start, until, node in sorted(_spans(graph), key=lambda span: span[2].position):
        if not any(
            each.kernels and not each.op.stream for each in graph.nodes[start + 1 : until + 1] if each is not node
        ):
            continue
        if start > run.until and run.collectives:
            graph.background.append(run)
            run = Background([], -1)
        collective = node.kernels[0]
        assert isinstance(collective, Collective)
        run, node.kernels = Background([*run.collectives, (start, collective)], max(until, run.until)), ()
    if run.collectives:
        graph.background.append(run)


def _spans(graph: Graph) -> Iterator[tuple[int, int, Node]]:
    """For each collective that does not block: the last node before it can start, and before its result is needed."""
    waiting: dict[int, set[int]] = {}  # by position, the buffers that depend on it
    for at, node in enumerate(graph.nodes):
        op = node.op
        for issued, pending in list(waiting.items()):
            needs = not pending.isdisjoint(op.reads)
            updates = op.phase == "optimizer" and graph.nodes[issued].op.phase != "optimizer"
            if updates or (needs and not op.stream and node.family != "collective"):
                del waiting[issued]
                yield _start(graph, issued), at - 1, graph.nodes[issued]
            elif needs:
                pending.update(op.writes)
        if node.family == "collective" and node.kernels and not op.call.args["blocking"]:
            waiting[at] = set(op.writes)
    for issued in waiting:
        yield _start(graph, issued), len(graph.nodes) - 1, graph.nodes[issued]


def _start(graph: Graph, issued: int) -> int:
    return max(0, issued - 1 - graph.nodes[issued].op.call.args.get("lead", 0))
