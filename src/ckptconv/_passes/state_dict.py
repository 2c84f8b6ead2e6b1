"""--state-dict: replaces the root with its weights, as a plain dict of plain tensors."""

from __future__ import annotations

import bisect
import shlex

from .._checkpoint.index import shown
from .._checkpoint.tensors import AnyTensor, Shell, Tensor
from .._checkpoint.weights import Weights, find_weights
from .._errors import OptionError
from .._pickles.nodes import Dict, Pickle
from .._torchscript.classes import saved_fields
from .patterns import is_inside
from .plan import Plan


def weights_of(plan: Plan) -> Weights:
    fields = saved_fields(plan.checkpoint)
    root, chosen = plan.checkpoint.root, plan.selected is not None
    return find_weights(root, plan.path, plan.budget, lambda c: fields.get(c, []), not chosen)


def _obstacle(tensor: AnyTensor, safetensors: bool) -> tuple[str, str] | None:
    if tensor.layout == "wrapper":
        return "Only this tensor's own class can rebuild it.", "Convert without --state-dict"
    if safetensors and (type(tensor) is Shell or tensor.dtype.safetensors is None):
        what = tensor.layout if type(tensor) is Shell else tensor.dtype.name
        return f"safetensors cannot hold a {what} tensor.", "Write a .pt file"
    return None


def _without_tensors(plan: Plan, places: list[str]) -> list[str]:
    """Tensors that are left out are listed one by one, so what holds them is not."""
    paths = sorted(p for paths in plan.index.tensors.values() for p in paths) if places else []

    def holds_tensors(place: str) -> bool:
        starts = (bisect.bisect_left(paths, place + end) for end in ("", ".", '["'))
        return any(at < len(paths) and is_inside(paths[at], place) for at in starts)

    return [place for place in places if not holds_tensors(place)]


def extract_state_dict(plan: Plan, safetensors: bool) -> None:
    checkpoint, weights = plan.checkpoint, weights_of(plan)
    empty_already = type(checkpoint.root) is Dict and not checkpoint.root
    if not weights.tensors and not empty_already:
        raise OptionError(
            "no-tensors",
            f"There are no weights {f'in {weights.path}' if weights.path else 'in this file'} to "
            "make a state dict of. See what it holds with `ckptconv inspect`, or write a .pt.",
        )
    root = Dict()
    for name, tensor in weights.tensors.items():
        cast_away = type(tensor) is Tensor and tensor.dtype in plan.target.casts
        obstacle = None if cast_away else _obstacle(tensor, safetensors)
        if obstacle is not None:
            advice = f"{obstacle[1]}, or leave it out with --drop."
            plan.find(
                "unwritable-tensor", "blocker", plan.index.tensors[tensor][0], obstacle[0], advice
            )
            continue
        tensor.steps = ()
        if type(tensor) is Tensor:
            tensor.requires_grad, tensor.hooks = False, None
        root += name, tensor
    checkpoint.pickles, checkpoint.members = {"data": Pickle(root)}, {}
    plan.path, plan.selected = weights.path, shown(weights.path)
    plan.omitted += _without_tensors(plan, weights.other_values)
    for rival in weights.rivals:
        plan.find(
            "other-weights",
            "warning",
            rival,
            f"This holds weights too; the ones in {plan.selected} were taken.",
            f"For these, convert with --select {shlex.quote(rival)}.",
        )
    for path in weights.uncertain:
        plan.find(
            "state-dict-uncertain",
            "warning",
            path,
            "The model's own code shapes its state dict here, so keys may be missing or misnamed.",
            "If load_state_dict objects, convert to a whole .pt and call the model's state_dict().",
        )
