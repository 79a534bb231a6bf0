from runcast.runtimes.local.compute_allocator import GraphNode, GraphPart, buffer_sizes


def sizes(*nodes, copies=1):
    return buffer_sizes([GraphPart(nodes)], [None, 0], copies)


def test_a_hole_that_is_too_small_stays_empty():
    first, second = GraphNode("a", None, 10), GraphNode("b", None, 5, ("a",))
    assert sizes(first, second, GraphNode("c", None, 10, ("b",)))[None] == 15
    assert sizes(first, second, GraphNode("c", None, 11, ("b",)))[None] == 26


def test_a_node_works_in_place_only_on_what_is_not_read_again():
    first, second = GraphNode("a", None, 10), GraphNode("b", None, 10, ("a",), in_place=True)
    assert sizes(first, second)[None] == 10
    assert sizes(first, second, GraphNode("", None, 0, ("a", "b")))[None] == 20


def test_a_pipeline_keeps_several_copies_of_what_crosses_to_a_gpu():
    nodes = GraphNode("a", None, 10), GraphNode("b", 0, 3, ("a",))
    assert sizes(*nodes) == {None: 10, 0: 13}
    assert sizes(*nodes, copies=4) == {None: 10, 0: 43}


def test_repeated_layers_give_what_they_give_when_each_is_replayed():
    nodes = (
        GraphNode("wide", None, 7, ("x",)),
        GraphNode("y", None, 4, ("wide", "x")),
        GraphNode("x", None, 3, ("y",)),
    )
    start, end = GraphPart((GraphNode("x", None, 3),)), GraphPart((GraphNode("logits", None, 50, ("x",)),))
    for count in range(1, 8):
        shared, separate = [GraphPart(nodes)] * count, [GraphPart(nodes) for _ in range(count)]
        assert buffer_sizes([start, *shared, end], [None]) == buffer_sizes([start, *separate, end], [None])
