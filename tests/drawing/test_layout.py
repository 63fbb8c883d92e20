import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerglass.drawing.layout import Arrow, Item, Rect, lay_out

SLACK = 0.01


@st.composite
def nested_graphs(draw):
    """Any boxes in any groups, with arrows between the boxes in either direction."""
    items = []
    for index in range(draw(st.integers(1, 22))):
        parent = draw(st.none() | st.integers(0, min(index - 1, 4))) if index else None
        items.append(Item(draw(st.integers(10, 200)), draw(st.integers(10, 70)), parent))
    leaves = st.sampled_from(sorted(set(range(len(items))) - {item.parent for item in items}))
    return items, draw(st.lists(st.builds(Arrow, leaves, leaves, st.integers(0, 1)), max_size=30))


def overlap(first, second):
    return (
        first.x + SLACK < second.x + second.width
        and second.x + SLACK < first.x + first.width
        and first.y + SLACK < second.y + second.height
        and second.y + SLACK < first.y + first.height
    )


def holds(outer, inner):
    return (
        outer.x - SLACK <= inner.x <= outer.x + outer.width - inner.width + SLACK
        and outer.y - SLACK <= inner.y <= outer.y + outer.height - inner.height + SLACK
    )


def spans(route):
    for (x, y), (next_x, next_y) in itertools.pairwise(route.points):
        yield Rect(min(x, next_x), min(y, next_y), abs(next_x - x), abs(next_y - y))


def crossings(layout, arrows):
    def side(start, end, point):
        area = (end[0] - start[0]) * (point[1] - start[1]) - (end[1] - start[1]) * (point[0] - start[0])
        return (area > SLACK) - (area < -SLACK)

    return sum(
        side(a, b, c) * side(a, b, d) < 0 and side(c, d, a) * side(c, d, b) < 0
        for (first, one), (second, other) in itertools.combinations(zip(arrows, layout.routes, strict=True), 2)
        if first.source != second.source
        for a, b in itertools.pairwise(one.points)
        for c, d in itertools.pairwise(other.points)
    )


def centre(box):
    return box.x + box.width / 2


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(nested_graphs())
def test_nothing_overlaps_and_no_arrow_crosses_a_box_or_a_title(graph):
    items, arrows = graph
    layout = lay_out(items, arrows)
    whole = Rect(0, 0, layout.width, layout.height)
    for item, box in zip(items, layout.boxes, strict=True):
        assert holds(whole if item.parent is None else layout.boxes[item.parent], box)
        assert item.parent is None or not overlap(box, layout.titles[item.parent])
    for first, second in itertools.combinations(range(len(items)), 2):
        assert items[first].parent != items[second].parent or not overlap(layout.boxes[first], layout.boxes[second])
    solid = [layout.titles.get(index, box) for index, box in enumerate(layout.boxes)]
    for arrow, route in zip(arrows, layout.routes, strict=True):
        source, target = layout.boxes[arrow.source], layout.boxes[arrow.target]
        assert holds(Rect(source.x, source.y + source.height, source.width, 0), Rect(*route.points[0], 0, 0))
        assert holds(target._replace(height=0), Rect(*route.points[-1], 0, 0))
        for span in spans(route):
            assert holds(whole, span)
            assert not any(overlap(span, box) for box in solid)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 14)), max_size=40))
def test_without_cycles_every_arrow_runs_downwards(pairs):
    layout = lay_out([Item(60, 20)] * 15, [Arrow(*sorted(pair)) for pair in pairs if pair[0] != pair[1]])
    for route in layout.routes:
        assert all(upper[1] <= lower[1] for upper, lower in itertools.pairwise(route.points))


def test_a_residual_network_is_one_straight_column_with_its_skips_beside_it():
    arrows = [Arrow(index, index + 1) for index in range(32)] + [Arrow(index, index + 4) for index in range(0, 32, 4)]
    layout = lay_out([Item(80 + 20 * (index % 3), 30) for index in range(33)], arrows)
    [spine] = {round(centre(box), 3) for box in layout.boxes}
    for route in layout.routes[32:]:
        assert spine + 60 < max(x for x, _ in route.points) < spine + 90
    assert crossings(layout, arrows) == 0


def test_a_mask_and_a_residual_connection_take_opposite_sides():
    block, hidden, mask, norm, query, key, value, scores, masked, mixed, added = range(11)
    pairs = [(hidden, norm), (norm, query), (norm, key), (norm, value), (query, scores), (key, scores)]
    pairs += [(scores, masked), (mask, masked), (masked, mixed), (value, mixed), (mixed, added), (hidden, added)]
    items = [Item(80, 30)] * 3 + [Item(80, 30, block)] * 8
    arrows = [Arrow(*pair) for pair in pairs]
    assert crossings(lay_out(items, arrows), arrows) == 0


def test_branches_listed_in_a_tangled_order_do_not_cross():
    arrows = [Arrow(0, 1 + branch) for branch in range(5)]
    arrows += [Arrow(1 + branch, 6 + 2 * branch % 5) for branch in range(5)]
    arrows += [Arrow(6 + branch, 11) for branch in range(5)]
    assert crossings(lay_out([Item(50, 20)] * 12, arrows), arrows) == 0


def test_opening_a_group_leaves_the_inside_of_another_as_it_was():
    items = [Item(40, 20), Item(70, 20, 0), Item(30, 20, 0), Item(50, 20, 0), Item(40, 20)]
    inner = [Arrow(1, 2), Arrow(1, 3), Arrow(2, 3)]
    closed = lay_out(items, [*inner, Arrow(3, 4)])
    opened = lay_out([*items, Item(300, 90, 4), Item(20, 20, 4)], [*inner, Arrow(3, 5), Arrow(5, 6)])

    def inside(layout):
        return [round(box[axis] - layout.boxes[0][axis], 3) for box in layout.boxes[1:4] for axis in (0, 1)]

    assert inside(closed) == inside(opened)


def test_boxes_with_no_arrows_fill_a_square_in_reading_order():
    layout = lay_out([Item(120, 40)] * 400, [])
    assert 0.5 < layout.width / layout.height < 2
    assert layout.boxes == sorted(layout.boxes, key=lambda box: (box.y, box.x))


def test_deep_chains_and_deep_nesting_need_no_recursion():
    chain = lay_out([Item(40, 20)] * 3000, [Arrow(index, index + 1) for index in range(2999)])
    assert chain.width == 40
    nest = lay_out([Item(40, 20), Item(40, 20), *(Item(40, 20, index) for index in range(1, 1500))], [Arrow(0, 1500)])
    assert holds(nest.boxes[1], nest.boxes[-1])


def test_arrows_too_long_to_route_are_marked_and_the_short_ones_stay_whole():
    count = 600
    arrows = [Arrow(index, index + 1) for index in range(count - 1)]
    arrows += [Arrow(index, count - 1 - index) for index in range(count // 2)]
    routes = lay_out([Item(40, 20)] * count, arrows).routes
    assert all(route.whole for route in routes[: count - 1])
    assert not routes[count - 1].whole


def test_nothing_to_lay_out_takes_no_room():
    assert (lay_out([], []).width, lay_out([], []).height) == (0, 0)


def test_a_parent_must_come_first():
    with pytest.raises(ValueError, match="after its parent"):
        lay_out([Item(10, 10, 1), Item(10, 10)], [])
