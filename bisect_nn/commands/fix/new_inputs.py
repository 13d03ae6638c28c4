"""Values that no change was made for."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from bisect_nn.commands.fix.parts import Feeds
from bisect_nn.core.store import TENSOR, LazyValue, fetch, fetch_tensor, identity, tensors_in
from bisect_nn.core.tolerance import is_float, widened
from bisect_nn.graph.generate import generate
from bisect_nn.graph.index import Graph

Draw = Callable[[np.ndarray, np.random.Generator], np.ndarray]
# At this size a square overflows in float16, and Exp does in float32.
EXTREME_FLOAT = 400
WIDER = 3


def shuffled(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Indices and masks stay valid. Other floats also shrink a little, each by its own."""
    value = rng.permutation(value.ravel()).reshape(value.shape)
    return value * rng.uniform(0.8, 1, value.shape) if _has_fractions(value) else value


def redrawn(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """From the same range."""
    finite = widened(value)[np.isfinite(widened(value))] if is_float(value.dtype) or value.dtype.kind in "iu" else []
    if len(np.unique(finite)) <= 2 or np.ptp(finite) > 2**31:  # a mask, or a few flags
        return shuffled(value, rng)
    drawn = rng.uniform(np.min(finite), np.max(finite), value.shape)
    return drawn if _has_fractions(value) else np.round(drawn)


def wider(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return shuffled(value, rng) * WIDER if _has_fractions(value) else shuffled(value, rng)


def _has_fractions(value: np.ndarray) -> bool:
    return is_float(value.dtype) and not np.array_equal(value, np.floor(value), equal_nan=True)


def candidates(graph: Graph, feeds: Feeds, draw: Draw, rng: np.random.Generator) -> Iterator[Feeds]:
    """Likeliest to be valid and telling first. The caller drops those that the original refuses."""
    shapes = {name: tensors[0].shape for name, value in feeds.items() if (tensors := tensors_in(value))}
    floats = [name for name in shapes if is_float(tensors_in(feeds[name])[0].dtype)]

    def drawn(held: LazyValue) -> LazyValue:
        if not isinstance(held, TENSOR):
            return held and [drawn(item) for item in held]
        return np.asarray(draw(fetch_tensor(held), rng)).astype(held.dtype)

    def every() -> Iterator[Feeds]:
        groups: Sequence[list[str]] = [list(shapes), floats, *([name] for name in shapes)]
        yield from ({**feeds, **{name: drawn(feeds[name]) for name in names}} for names in groups[:4])
        yield from ({**feeds, **generate(graph, shapes, names, int(rng.integers(1 << 31)))} for names in groups[:2])

    given = content_of(feeds)
    return (candidate for candidate in every() if content_of(candidate) != given)


def is_finite(values: Feeds) -> bool:
    floats = (tensor for held in values.values() for tensor in tensors_in(held) if is_float(tensor.dtype))
    return all(np.isfinite(widened(fetch_tensor(tensor))).all() for tensor in floats)


def content_of(feeds: Feeds) -> str:
    return identity([fetch(value) for value in feeds.values()])


def extreme(feeds: Feeds, names: Iterable[str]) -> Feeds:
    """With these inputs scaled up: floats until naive formulas overflow, integers to half their dtype's range."""
    result = dict(feeds)
    for name in (name for name in names if isinstance(feeds[name], TENSOR)):
        value = fetch_tensor(feeds[name])
        if is_float(value.dtype) and value.itemsize > 1:
            largest = np.abs(widened(value)).max(where=np.isfinite(widened(value)), initial=0)
            result[name] = np.asarray(value * max(1, EXTREME_FLOAT / (largest or 1))).astype(value.dtype)
        elif value.dtype.kind in "iu" and value.itemsize <= 4:
            largest = np.abs(value.astype(np.int64)).max(initial=1)
            result[name] = np.asarray(value * max(1, int(np.iinfo(value.dtype).max // 2 // largest)), value.dtype)
    return result
