"""--state-dict: replaces the root with its weights, as a plain dict of plain tensors."""

from __future__ import annotations

import bisect

from ..._checkpoint.checkpoint import Checkpoint
from ..._checkpoint.choice import Search
from ..._checkpoint.inventory import shown
from ..._checkpoint.patterns import is_inside
from ..._checkpoint.tensors import AnyTensor, Tensor
from ..._checkpoint.walk import is_state_dict
from ..._checkpoint.weights import Weights, find_weights
from ..._errors import OptionError
from ..._pickles.nodes import Dict, Pickle
from ..._shell import word
from ..._tables.formats import ZIP
from ..._torchscript.classes import saved_fields
from ..conversion import Conversion


def weights_of(conversion: Conversion) -> Weights:
    fields = saved_fields(conversion.checkpoint)
    root, chosen = conversion.checkpoint.root, conversion.selected is not None
    search = Search(root, conversion.budget, from_arrays=conversion.from_arrays)
    weights = find_weights(root, conversion.path, search, lambda c: fields.get(c, []), not chosen)
    if conversion.from_arrays and not chosen:  # Caffe2 keeps each weight's momentum beside it
        momenta = {f"{name}_momentum" for name in weights.tensors}
        weights.tensors = {k: tensor for k, tensor in weights.tensors.items() if k not in momenta}
    return weights


def _obstacle(conversion: Conversion, tensor: AnyTensor) -> str | None:
    """Why the output cannot hold the tensor."""
    if tensor.layout == "wrapper":
        return "Only this tensor's own class can rebuild it."
    cast_away = type(tensor) is Tensor and tensor.dtype in conversion.target.casts
    if not cast_away and conversion.writer.cannot_hold(tensor):
        what = tensor.dtype.name if type(tensor) is Tensor else tensor.layout
        return f"{conversion.writer.flag} cannot hold a {what} tensor."
    return None


def _without_tensors(conversion: Conversion, places: list[str]) -> list[str]:
    """The places that hold no tensors. Tensors that are left out are listed one by one instead."""
    if not places:
        return []
    paths = sorted(path for own in conversion.inventory.tensors.values() for path in own)

    def holds_tensors(place: str) -> bool:
        starts = (bisect.bisect_left(paths, place + end) for end in ("", ".", '["'))
        return any(at < len(paths) and is_inside(paths[at], place) for at in starts)

    return [place for place in places if not holds_tensors(place)]


def _is_flat_already(conversion: Conversion) -> bool:
    """Whether the root is a plain state dict, as in nearly all safetensors files and shards."""
    root, tensors = conversion.checkpoint.root, conversion.inventory.tensors
    if conversion.is_cut or conversion.from_arrays or len(conversion.checkpoint.pickles) > 1:
        return False
    if not is_state_dict(root) or len(set(root[::2])) < len(root[::2]):  # a key may come twice
        return False
    kinds = {tensor.dtype: tensor for tensor in tensors}.values()
    is_plain = not any(tensor.requires_grad for tensor in root[1::2])
    return is_plain and not any(_obstacle(conversion, tensor) for tensor in kinds)


def _make_root(conversion: Conversion, root: Dict) -> None:
    metadata = conversion.checkpoint.metadata
    conversion.part.checkpoint = Checkpoint(ZIP, {"data": Pickle(root)}, {}, metadata)


def extract_state_dict(conversion: Conversion) -> None:
    if not conversion.flat:
        return
    if _is_flat_already(conversion):
        conversion.was_flat, conversion.selected = True, shown(conversion.path)
        _make_root(conversion, conversion.checkpoint.root)
        return
    checkpoint, weights = conversion.checkpoint, weights_of(conversion)
    empty_already = type(checkpoint.root) is Dict and not checkpoint.root
    if not weights.tensors and not empty_already:
        raise OptionError(
            "no-tensors",
            f"There are no weights {f'in {weights.path}' if weights.path else 'in this file'} to "
            "make a state dict of. See what it holds with `ckptconv inspect`, or write a .pt.",
        )
    _make_root(conversion, _plain_dict(conversion, weights))
    conversion.path, conversion.selected = weights.path, shown(weights.path)
    conversion.omitted += _without_tensors(conversion, weights.other_values)
    _report_doubts(conversion, weights)


def _plain_dict(conversion: Conversion, weights: Weights) -> Dict:
    """Each tensor loses its attributes, hooks and gradient."""
    root = Dict()
    for name, tensor in weights.tensors.items():
        if (obstacle := _obstacle(conversion, tensor)) is not None:
            path = conversion.inventory.tensors[tensor][0]
            conversion.find("unwritable-tensor", path, obstacle)
            continue
        tensor.steps = ()
        if type(tensor) is Tensor:
            tensor.requires_grad, tensor.hooks = False, None
        root += name, tensor
    return root


def _report_doubts(conversion: Conversion, weights: Weights) -> None:
    for rival in weights.rivals:
        message = f"This holds weights too; the ones in {conversion.selected} were taken."
        conversion.find("other-weights", rival, message, path=word(shown(rival)))
    _report_networks(conversion, weights.merged)
    if conversion.options.dequantize:
        for path in weights.packed:
            message = "This quantized module keeps its weights where only its own code finds them."
            advice = "Save the model's state_dict(), and convert that with --dequantize."
            conversion.find("quantized", path, message, advice=advice)
    for path in weights.uncertain:
        conversion.find(
            "state-dict-uncertain",
            path,
            "The model's own code shapes its state dict here, so keys may be missing or misnamed.",
        )


def _report_networks(conversion: Conversion, networks: list[str]) -> None:
    for network in networks:
        advice = f"For this one alone, convert with --select {word(network)}."
        if len(networks) == 1:
            message = "This network's keys were written with its own name before them."
            conversion.find("wrapper-prefix", network, message, advice=advice)
            continue
        conversion.find(
            "other-weights",
            network,
            "This is one of several networks. All were written, each under its own name, and a "
            "model that is only one of them will not load that.",
            advice=advice,
        )
