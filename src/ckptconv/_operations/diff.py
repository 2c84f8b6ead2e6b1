"""Two checkpoints compared tensor by tensor, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._checkpoint.structure import entries, roots, tensor_in
from .._checkpoint.tensors import AnyTensor, Tensor
from .._checkpoint.walk import Walk
from .._checkpoint.weights import unquoted
from .._errors import OptionError, ReadError, bad_option
from .._options import Options
from .._passes.conversion import Conversion
from .._passes.reshape.arrays import make_tensors
from .._passes.reshape.state_dict import weights_of
from .._pickles.nodes import Global
from .._results import Diff, TensorDiff
from .._streaming import activity
from .._tables import limits
from .._trees.source import Source
from .diff_files import different_files
from .steps import Work, opened


@contextmanager
def _blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except ReadError as error:
        if str(source) in error.message:
            raise
        raise ReadError(error.code, f"{source}: {error.message}") from None


def _all_paths(conversion: Conversion) -> dict[AnyTensor, tuple[str, ...]]:
    """The inventory keeps only a tied tensor's first few paths."""
    tensors = conversion.inventory.tensors
    many: dict[AnyTensor, dict[str, None]]
    many = {tensor: {} for tensor, paths in tensors.items() if len(paths) >= limits.ALIASES}
    if not many:
        return tensors
    for site in Walk(roots(conversion.checkpoint), conversion.budget):
        if isinstance(site.node, AnyTensor) and site.node in many:
            many[site.node][site.path] = None
    return tensors | {tensor: tuple(paths) for tensor, paths in many.items()}


def _by_path(conversion: Conversion) -> dict[str, AnyTensor]:
    named: dict[str, AnyTensor] = {}
    for tensor, paths in _all_paths(conversion).items():
        for path in paths:
            name, copy = unquoted(path), 1
            while named.setdefault(name, tensor) is not tensor:
                copy += len(named)
                name = f"{path} #{copy}"
    return named


def _is_flat(conversion: Conversion) -> bool:
    items = entries(conversion.checkpoint.root)
    return items is not None and all(tensor_in(value) is not None for value in items[1::2])


def _pairs(
    a: list[Conversion], b: list[Conversion]
) -> list[tuple[Conversion | None, Conversion | None]]:
    """The same weights may have another file's name on each side."""

    def identity(conversion: Conversion) -> object:
        part = conversion.part
        return part.weights.identity if part.weights else part.name.removeprefix("./")

    left, right = ({identity(each): each for each in side} for side in (a, b))
    first_a, first_b = identity(a[0]), identity(b[0])
    if first_a not in right and first_b not in left and not (a[0].part.label or b[0].part.label):
        right[first_a] = right.pop(first_b)
    return [(left.get(key), right.get(key)) for key in left | right]


def _name_all(a: list[Conversion], b: list[Conversion], result: Diff) -> list[dict[str, AnyTensor]]:
    sides: list[dict[str, AnyTensor]] = [{}, {}]
    for left, right in _pairs(a, b):
        if left is not None and right is not None:
            named = _name_tensors(left, right, result)
        else:
            named = [_by_path(each) if each else {} for each in (left, right)]
        owner = left or right
        assert owner is not None
        for side, tensors in zip(sides, named, strict=True):
            side |= {owner.address(path): tensor for path, tensor in tensors.items()}
    return sides


def _name_tensors(a: Conversion, b: Conversion, result: Diff) -> list[dict[str, AnyTensor]]:
    """A whole checkpoint is compared with a state dict through its own state dict."""
    if bool(a.inventory.tensors) != bool(b.inventory.tensors):
        make_tensors(a)
        make_tensors(b)
    named = [_by_path(a), _by_path(b)]
    if _is_flat(a) == _is_flat(b) or named[0].keys() == named[1].keys():
        return named
    try:
        weights = [weights_of(a).tensors, weights_of(b).tensors]
    except OptionError:
        return named
    composite = any(type(t) is not Tensor for side in weights for t in side.values())
    if composite or len(weights[0].keys() & weights[1]) <= len(named[0].keys() & named[1]):
        return named
    result.compared = "state-dict"
    return weights


def _quantization(tensor: AnyTensor) -> list[object]:
    """The tensor's scalar parameters. Per-channel ones are tensors, with paths of their own."""
    parameters = getattr(tensor, "quantizer", None) or ()
    scalars = (each for each in parameters if type(each) in (Global, int, float))
    return [each.full if type(each) is Global else each for each in scalars]


def _compare(path: str, a: AnyTensor, b: AnyTensor, atol: float, rtol: float) -> TensorDiff:
    from .._streaming.compare import compare

    row = TensorDiff(path, a.dtype.name, b.dtype.name, a.shape, b.shape)
    if (a.shape, a.layout, _quantization(a)) != (b.shape, b.layout, _quantization(b)):
        return row
    row.mismatched, row.max_abs_error, row.max_rel_error = 0, 0.0, 0.0
    if type(a) is Tensor and type(b) is Tensor:
        row.mismatched, row.max_abs_error, row.max_rel_error = compare(a.view, b.view, atol, rtol)
    return row


def _check_data(work: Work) -> None:
    """Refuse tensors that repeat their data beyond the limits, or that fail a CRC."""
    dense = [t for part in work.parts for t in part.inventory.tensors if type(t) is Tensor]
    size = sum(math.prod(t.shape) * t.dtype.size for t in dense)
    limits.check_growth("through shared or repeated data, its tensors", size, work.files.size)
    for tensor in dense:
        tensor.storage.blob.verify()


def _compare_tensors(a: Work, b: Work, atol: float, rtol: float, result: Diff) -> None:
    left, right = _name_all(a.parts, b.parts, result)
    result.added = [path for path in right if path not in left]
    result.removed = [path for path in left if path not in right]
    for path in filter(right.__contains__, left):
        row = _compare(path, left[path], right[path], atol, rtol)
        retyped = row.dtype_a != row.dtype_b
        if row.mismatched != 0 or (retyped and not (atol or rtol)):
            result.changed.append(row)
        elif retyped or row.max_abs_error:
            result.within_tolerance.append(row)
        else:
            result.identical += 1


def diff(a: Source, b: Source, atol: float, rtol: float) -> Diff:
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise bad_option("--atol and --rtol must be finite, and not negative.")
    result = Diff(a=str(a), b=str(b))
    with ExitStack() as stack:
        sides = []
        for source in (a, b):
            with _blaming(source):
                work = stack.enter_context(opened(source, Options()))
                _check_data(work)
            sides.append(work)
        left, right = sides
        activity.note("Comparing")
        _compare_tensors(left, right, atol, rtol, result)
        result.files = different_files(left.model, right.model, bool(atol or rtol))
        for work in sides:
            work.files.confirm_unchanged()
    result.equal = not (result.added or result.removed or result.changed or result.files)
    return result
