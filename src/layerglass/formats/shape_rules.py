"""The arithmetic on shapes that TensorFlow's and Relay's operators share.

A size that does not follow is None. Shapes that do not fit an operator raise one of `MISFITS`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from layerglass.graph import Shape
from layerglass.graph.core import elements

Size = int | str | None

MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_MOST_AXES = 32


def refined(known: Shape | None, inferred: Shape | None) -> Shape | None:
    """What a file says of a shape counts, and inference only fills its gaps."""
    if inferred is None or len(inferred) > _MOST_AXES or not all(map(_is_size, inferred)):
        return known
    if known is None:
        return tuple(inferred)
    if len(known) != len(inferred):
        return known
    return tuple(other if size is None else size for size, other in zip(known, inferred, strict=True))


def _is_size(size: object) -> bool:
    return size is None or isinstance(size, str) or (type(size) is int and 0 <= size < 2**63)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    return tuple(map(_broadcast_size, zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)))


def _broadcast_size(sizes: Iterable[Size]) -> Size:
    others = set(sizes) - {1}
    numbers = [size for size in others if isinstance(size, int)]
    if numbers[1:]:
        raise ValueError("the sizes differ")
    return numbers[0] if numbers else 1 if not others else others.pop() if len(others) == 1 else None


def scaled(size: Size, times: int = 1, plus: int = 0) -> Size:
    return size * times + plus if isinstance(size, int) else size if (times, plus) == (1, 0) else None


def divided(size: Size, parts: int) -> Size:
    return size // parts if isinstance(size, int) else size if parts == 1 else None


def windows(size: Size, kernel: Size, stride: int, dilation: int = 1, padding: int = 0, round_up: bool = False) -> Size:
    """How many fit along one axis. `padding` is that of both ends together."""
    if not isinstance(kernel, int):
        return None
    room = scaled(size, plus=padding - dilation * (kernel - 1) - 1 + (stride - 1) * round_up + stride)
    return divided(room, stride)


def product(left: Shape, right: Shape, left_transposed: bool = False, right_transposed: bool = False) -> Shape:
    return (
        *broadcast(left[:-2], right[:-2]),
        left[-1 if left_transposed else -2],
        right[-2 if right_transposed else -1],
    )


def reshaped(shape: Shape | None, sizes: Sequence[Size]) -> Shape:
    """A size of -1 takes what the others leave."""
    rest = [size for size in sizes if size != -1]
    total, taken = elements(shape), elements(tuple(rest))
    left = total // taken if total is not None and taken else None
    return tuple(left if size == -1 else size for size in sizes)


def reduced(shape: Shape, axes: Iterable[int], keep: bool) -> Shape:
    gone = {range(len(shape))[axis] for axis in axes}
    return tuple(1 if axis in gone else size for axis, size in enumerate(shape) if keep or axis not in gone)


def resized(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """With `sizes` in the place of one axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def expanded(shape: Shape, axis: int, *sizes: Size) -> Shape:
    axis = range(len(shape) + 1)[axis]
    return (*shape[:axis], *sizes, *shape[axis:])


def squeezed(shape: Shape, axes: Sequence[int]) -> Shape | None:
    if axes:
        return reduced(shape, axes, keep=False)
    return None if elements(shape) is None else tuple(size for size in shape if size != 1)


def joined(shapes: Sequence[Shape], axis: int) -> Shape:
    common = tuple(next((size for size in sizes if size is not None), None) for sizes in zip(*shapes, strict=True))
    lengths = [size for shape in shapes if isinstance(size := shape[axis], int)]
    return resized(common, axis, sum(lengths) if len(lengths) == len(shapes) else None)


def padded(shape: Shape, widths: Sequence[Sequence[int]]) -> Shape:
    return tuple(scaled(size, plus=sum(ends)) for size, ends in zip(shape, widths, strict=True))


def sliced(size: Size, part: slice) -> Size:
    return len(range(size)[part]) if isinstance(size, int) else size if part.indices(2**62) == (0, 2**62, 1) else None
