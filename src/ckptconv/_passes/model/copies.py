"""A second copy of a model's main weights must not stop it. One with a blocker is left out."""

from __future__ import annotations

import math

from ..._checkpoint.tensors import Tensor
from ..._readers.layout import is_named_as_a_copy, may_be_a_copy
from ..._tables.findings import NOTE
from ..._tables.libraries import PIPELINE
from ..._tables.pieces import WEIGHT_NAME
from ..conversion import Conversion, WholeConversion

_ADVICE = "If you need it too, convert it by itself."


def leave_out_blocked_copies(whole: WholeConversion) -> None:
    for each in [each for each in whole.parts[1:] if each.blockers and _is_copy(whole, each)]:
        whole.parts.remove(each)
        whole.model.parts.remove(each.part)
        shards = {tensor.shard for tensor in each.inventory.tensors if tensor.shard}
        whole.omitted += [each.part.name, *sorted(shards)]
        message = f"This other copy of the weights was left out. {each.blockers[0].message}"
        whole.find("not-converted", each.part.name, message, NOTE, _ADVICE)


def _is_copy(whole: WholeConversion, each: Conversion) -> bool:
    main, name, weights = whole.parts[0], each.part.name, each.part.weights
    if main.part.weights is None or main.blockers:
        return False
    if weights is not None:  # a variant is a copy only of another of its kind that is sound
        sound = (other for other in whole.parts if other.part.weights and not other.blockers)
        kin = [other for other in sound if _kind(other) == _kind(each)]
        return any(is_named_as_a_copy(name) or _layers(other) & _layers(each) for other in kin)
    is_as_large = 2 * _element_count(each) >= _element_count(main)
    is_placed_as_copy = may_be_a_copy(name, in_pipeline=PIPELINE in whole.model.files)
    if is_named_as_a_copy(name) or (is_placed_as_copy and is_as_large):
        return True
    return _has_values_of(main, each)


def _kind(each: Conversion) -> object:
    return each.part.weights and (each.part.weights.folder, each.part.weights.family)


def _layers(each: Conversion) -> set[str]:
    return {paths[0].rpartition(".")[0] or paths[0] for paths in each.inventory.tensors.values()}


def _element_count(each: Conversion) -> int:
    return sum(math.prod(tensor.shape) for tensor in each.inventory.tensors)


def _has_values_of(main: Conversion, other: Conversion) -> bool:
    """Whether `other` holds main's weights and no others, up to rounding and a key prefix."""
    from ..._streaming.compare import compare

    theirs = {
        path.split(".", depth)[-1]: tensor
        for depth in (2, 1, 0)
        for tensor, paths in other.inventory.tensors.items()
        for path in paths
    }

    def is_held(tensor: object, path: str) -> bool:
        twin = theirs.get(path)
        if type(tensor) is not Tensor or type(twin) is not Tensor or twin.shape != tensor.shape:
            return False
        return compare(tensor.view, twin.view, atol=1e-7, rtol=2**-7)[0] == 0

    tensors = main.inventory.tensors
    twins = {theirs.get(path) for paths in tensors.values() for path in paths}
    extra = (paths[0] for tensor, paths in other.inventory.tensors.items() if tensor not in twins)
    if not tensors or any(map(WEIGHT_NAME.search, extra)):
        return False
    return all(is_held(tensor, paths[0]) for tensor, paths in tensors.items())
