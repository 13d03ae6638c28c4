"""Decides whether two values agree. docs/verdicts.md explains the rule."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from bisect_nn.core.parts import GAP, LEAST_PART_SCALE, scales_in_one_sample
from bisect_nn.core.results import Difference
from bisect_nn.core.store import LazyValue, Stored, Value, fetch, fetch_tensor, identity, tensors_in

# Of the tensor's scale. Narrower floats, integers, booleans and strings must match exactly.
DEFAULT_LIMITS = {"float64": 1e-6, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
# Values this large, and GAP binades above the rest, are a mask and do not set the scale.
HUGE = 1000.0
# Without the mask only rounding residue may be left, which is no scale either.
LEAST_UNMASKED_SCALE = 1e-3
KINDS_BY_GRAVITY = ("shape", "dtype", "nonfinite", "values")


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def widened(array: np.ndarray) -> np.ndarray:
    """The array in a dtype that NumPy does exact enough arithmetic in."""
    if array.dtype == np.float32 or array.dtype.kind == "c":
        return array
    return array.astype(np.float32 if is_float(array.dtype) and array.itemsize < 4 else np.float64)


def scale_of(magnitudes: np.ndarray) -> float:
    """The largest of these finite magnitudes, leaving out a cluster of huge ones."""
    largest = float(magnitudes.max(initial=0))
    if largest < HUGE or not is_float(magnitudes.dtype):
        return largest
    binades = np.flatnonzero(np.bincount(np.frexp(magnitudes[magnitudes > 0])[1] + 1100)) - 1100
    for below, above in zip(binades[:-1].tolist(), binades[1:].tolist(), strict=True):
        if above - below > GAP and above > np.log2(HUGE):
            return max(float(magnitudes[magnitudes < 2.0**below].max()), LEAST_UNMASKED_SCALE)
    return largest


@dataclass(frozen=True)
class Errors:
    """Element by element, flattened."""

    absolute: np.ndarray  # 0 where either side is not finite
    scale: np.ndarray | float
    nonfinite: np.ndarray | None  # where NaN or infinity is on one side only

    @property
    def relative(self) -> np.ndarray:
        return self.absolute / self.scale


def errors_between(a: np.ndarray, b: np.ndarray, by_parts: bool = False) -> Errors:
    """For two tensors of one shape."""
    shape, a, b = a.shape, a.reshape(-1), b.reshape(-1)
    if a.dtype.kind in "OUS":
        return Errors((a != b).astype(np.float64), 1.0, None)
    x, y, nonfinite = widened(a), widened(b), None
    with np.errstate(all="ignore"):
        magnitudes = np.maximum(np.abs(x), np.abs(y))
        if not np.isfinite(magnitudes.max(initial=0)):
            finite = np.isfinite(magnitudes)
            nonfinite = ~(finite | (x == y) | (np.isnan(x) & np.isnan(y)))
            x, y, magnitudes = (np.where(finite, v, 0) for v in (x, y, magnitudes))
        absolute = np.abs(x - y)
        np.minimum(absolute, np.finfo(magnitudes.dtype).max, out=absolute)
    if a.dtype.kind in "iu" and a.itemsize == 8:  # float64 cannot tell large neighbours apart
        absolute = np.maximum(absolute, a != b)
    largest = float(magnitudes.max(initial=0))
    bulk = scale_of(magnitudes) if is_float(a.dtype) else largest
    scale = np.maximum(magnitudes, bulk) if bulk < largest else bulk or 1.0
    if by_parts and bulk and is_float(a.dtype) and absolute.any():
        scale = scales_in_one_sample(magnitudes.reshape(shape), bulk)
    return Errors(absolute, scale, nonfinite if nonfinite is not None and nonfinite.any() else None)


@dataclass(frozen=True)
class Tolerance:
    """NumPy's `allclose` rule when the user gave `rtol` or `atol`, else a share of each tensor's scale."""

    rtol: float | None = None
    atol: float | None = None
    factor: float = 1.0  # widens the rule, to ask for a margin; 0 asks for equality
    by_parts: bool = False  # large values in one part of a tensor do not set the scale of another

    @property
    def is_users(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def allclose(self) -> tuple[float, float]:
        return 1e-5 if self.rtol is None else self.rtol, 1e-8 if self.atol is None else self.atol

    def times(self, factor: float) -> "Tolerance":
        return replace(self, factor=self.factor * factor)

    @property
    def closer(self) -> "Tolerance":
        """The user's own rule goes by each element already."""
        return replace(self, by_parts=not self.is_users)

    def allowed(self, errors: Errors, b: np.ndarray) -> np.ndarray | float:
        """The largest absolute error that still agrees, for each element."""
        if not self.is_users or b.dtype.kind in "OUSb":
            return self.factor * DEFAULT_LIMITS.get(b.dtype.name, 0.0) * errors.scale
        rtol, atol = self.allclose
        return self.factor * (atol + rtol * np.nan_to_num(np.abs(widened(b.reshape(-1)))))

    def surely_allows(self, error: float, dtypes: Iterable[np.dtype]) -> bool:
        """Whether an error over the scale is known to agree without a look at the values."""
        limit = min((DEFAULT_LIMITS.get(dtype.name, 0.0) for dtype in dtypes), default=0.0)
        return not (self.is_users or self.by_parts) and error < self.factor * limit

    def __str__(self) -> str:
        if self.is_users:
            return "allclose with rtol={:g}, atol={:g}".format(*self.allclose)
        return "a relative error of 1e-4 for float32, 2e-3 for float16, exact for integers"


EXACT = Tolerance(factor=0.0)
# A search asks about the same two tensors several times, and all gradients together are as large as the model.
_compared: WeakKeyDictionary[Stored, dict[tuple[str, Tolerance], Difference | None]] = WeakKeyDictionary()


def compare(name: str, held_a: LazyValue, held_b: LazyValue, tolerance: Tolerance) -> Difference | None:
    if not (isinstance(held_a, Stored) and isinstance(held_b, Stored)):
        return _difference(name, fetch(held_a), fetch(held_b), tolerance)
    known, key = _compared.setdefault(held_b, {}), (identity(held_a), tolerance)
    if key not in known:
        known[key] = _difference(name, held_a.load(), held_b.load(), tolerance)
    found = known[key]
    return found and replace(found, tensor=name)


def _difference(name: str, a: Value, b: Value, tolerance: Tolerance) -> Difference | None:
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return worst([compare(name, x, y, tolerance) for x, y in zip(a, b, strict=True)])
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return None if a is None and b is None else Difference(name, "shape", _layout(a), _layout(b))
    if a.shape != b.shape:
        return Difference(name, "shape", _layout(a), _layout(b))
    if a.dtype != b.dtype:
        return Difference(name, "dtype", a.dtype.name, b.dtype.name)
    ordinary = None if tolerance.is_users else _gap_and_scale(a, b)
    if ordinary:
        gap, scale = ordinary
        least = min(scale, LEAST_PART_SCALE) if tolerance.by_parts else scale
        if gap < 0.99 * tolerance.factor * DEFAULT_LIMITS["float32"] * least:
            return None
    if ordinary and not tolerance.by_parts:
        gaps = a.reshape(-1) - b.reshape(-1)
        errors = Errors(np.abs(gaps, out=gaps), ordinary[1], None)
    else:
        errors = errors_between(a, b, tolerance.by_parts)
    over = errors.absolute > tolerance.allowed(errors, b) if errors.nonfinite is None else errors.nonfinite
    if not over.any():
        return None
    relative = errors.relative
    at = int(np.argmax(over if errors.nonfinite is not None else np.where(over, relative, -1)))
    found = Difference(
        name,
        "nonfinite",
        str(a.flat[at]),
        str(b.flat[at]),
        index=tuple(map(int, np.unravel_index(at, a.shape))),
        count=int(over.sum()),
        size=a.size,
    )
    if errors.nonfinite is not None:
        return found
    return replace(found, kind="values", error=float(relative[at]), max_abs=float(errors.absolute.max()))


def _layout(value: object) -> str:
    if isinstance(value, np.ndarray):
        return str(list(value.shape))
    return f"a sequence of {len(value)}" if isinstance(value, list) else "no value"


def worst(differences: list[Difference | None]) -> Difference | None:
    found = [d for d in differences if d is not None]
    return min(found, key=lambda d: (KINDS_BY_GRAVITY.index(d.kind), -(d.error or 0)), default=None)


def compare_all(a: Mapping[str, LazyValue], b: Mapping[str, LazyValue], tolerance: Tolerance) -> Difference | None:
    """The gravest difference among the values of `a`, one in memory at a time."""
    return worst([compare(name, a[name], b[name], tolerance) for name in a])


def magnitude(difference: Difference | None) -> float:
    """A difference as one number: 0 for none, and infinity when it is not one of values."""
    if difference is None:
        return 0.0
    return float("inf") if difference.error is None else difference.error


def error_of(held_a: LazyValue, held_b: LazyValue) -> float:
    """`magnitude` of the exact difference, in fewer passes over ordinary float32 tensors."""
    a, b = fetch(held_a), fetch(held_b)
    ordinary = _gap_and_scale(a, b)
    return ordinary[0] / ordinary[1] if ordinary else magnitude(compare("", a, b, EXACT))


def _gap_and_scale(a: Value, b: Value) -> tuple[float, float] | None:
    """Only for two float32 tensors that are finite and have no mask."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape and a.dtype == b.dtype == "f4":
        scale = float(np.abs([a.max(initial=0), a.min(initial=0), b.max(initial=0), b.min(initial=0)]).max())
        if 0 < scale < HUGE:
            gap = a - b
            return abs(float(max(gap.max(), -gap.min()))), scale
    return None


def largest_error(a: Mapping[str, LazyValue], b: Mapping[str, LazyValue]) -> float:
    return max((error_of(a[name], b[name]) for name in a), default=0.0)


def has_numbers(held: LazyValue) -> bool:
    """False for a value that is empty, or NaN and infinity throughout."""
    return held is None or any(_numbers(fetch_tensor(tensor)).size for tensor in tensors_in(held))


def is_uniform(held: LazyValue) -> bool:
    """Whether it has several elements, and those that are numbers are all the same."""
    arrays = [fetch_tensor(tensor) for tensor in tensors_in(held)]
    return bool(arrays) and all(array.size > 1 and _is_one_value(_numbers(array)) for array in arrays)


def is_blank(held: LazyValue) -> bool:
    """A lone number counts where it is a truth value, or a float at one of the usual ends of saturation."""
    tensors = tensors_in(held)
    if len(tensors) == 1 and tensors[0].size == 1 and has_numbers(held):
        lone = fetch_tensor(tensors[0])
        return lone.dtype.kind == "b" or (is_float(lone.dtype) and abs(widened(lone).item()) in (0, 1))
    return not has_numbers(held) or is_uniform(held)


def blank_among(values: Mapping[str, LazyValue], names: Iterable[str]) -> list[str]:
    return [name for name in names if is_blank(values[name])]


def _numbers(array: np.ndarray) -> np.ndarray:
    return array[np.isfinite(widened(array))] if is_float(array.dtype) else array.reshape(-1)


def _is_one_value(flat: np.ndarray) -> bool:
    return bool((flat == flat[:1]).all())
