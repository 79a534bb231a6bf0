"""Activations that wait in the host's memory between the forward pass and the backward pass."""

from dataclasses import replace
from math import ceil

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Graph
from runcast.runtimes.kernels import Collective

_LEAST_BYTES = 2**20


def offload_activations(graph: Graph, context: Context) -> None:
    if not context.training.offloads("activations"):
        return
    last_forward: dict[int, int] = {}
    first_backward: dict[int, int] = {}
    for at, node in enumerate(graph.nodes):
        for index in node.reads + node.op.writes:
            if node.op.phase == "forward":
                last_forward[index] = at
            else:
                first_backward.setdefault(index, at)
    turn, copies = graph.forward_end(), []
    for index in sorted(last_forward.keys() & first_backward.keys()):
        buffer = graph.buffers[index]
        if buffer.role == "activation" and buffer.held_bytes >= _LEAST_BYTES and first_backward[index] <= buffer.freed:
            graph.buffers.append(replace(buffer, born=first_backward[index]))
            graph.buffers.append(replace(buffer, born=last_forward[index], freed=first_backward[index], on_host=True))
            buffer.freed = last_forward[index]
            copies.append((last_forward[index], Collective("offload", ceil(buffer.held_bytes), 1)))
    copies.sort(key=lambda each: each[0])
    graph.background.append(Background(copies, turn))
    graph.background.append(Background([(turn, copy) for _, copy in copies], graph.backward_end()))
