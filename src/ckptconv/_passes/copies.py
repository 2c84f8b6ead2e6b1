"""A second copy of a model's main weights must not stop it. One with a blocker is left out."""

from __future__ import annotations

from .._checkpoint.tensors import Tensor
from .._readers.json_file import json_or_none
from .._readers.layout import is_named_as_a_copy, named_folders
from .._tables.findings import NOTE
from .._tables.libraries import PIPELINE
from .conversion import Conversion, WholeConversion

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
    main, weights = whole.parts[0], each.part.weights
    if main.part.weights is None or main.blockers:
        return False
    if weights is not None:  # a variant is a copy only while another of its kind is sound
        sound = (other.part.weights for other in whole.parts if not other.blockers)
        return any(other and other.identity[:2] == weights.identity[:2] for other in sound)
    named = named_folders(json_or_none(whole.model.files.get(PIPELINE)), None, ())
    return is_named_as_a_copy(each.part.name, named) or _has_values_of(main, each)


def _has_values_of(main: Conversion, other: Conversion) -> bool:
    """Up to rounding, under the same names or inside a training checkpoint."""
    from .._streaming.compare import compare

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
    return bool(tensors) and all(is_held(tensor, paths[0]) for tensor, paths in tensors.items())
