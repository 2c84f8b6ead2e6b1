"""Reports what no edit to the file can fix."""

from __future__ import annotations

from .._checkpoint.imports import is_dangerous
from .._checkpoint.inline import array_dtype
from .._checkpoint.structure import class_of
from .._checkpoint.walk import is_container
from .plan import Plan
from .strip_prefix import unwrapped


def about_source(plan: Plan) -> None:
    """These hold for the source, whatever is then cut from it."""
    checkpoint = plan.checkpoint
    archives = [site.node.checkpoint for site in plan.index.archives]
    names = checkpoint.names.union(*(archive.names for archive in archives))
    for name in sorted(filter(is_dangerous, names)):
        plan.find(
            "dangerous-import",
            "warning",
            "",
            f"The pickle names {name}, which can run any code on your computer. ckptconv did not "
            "run it, but loading with weights_only=False would.",
            "Unless you trust this file, take only its weights: use --format safetensors.",
        )
    reached = {id(site.node) for site in plan.index.calls} | set(map(id, plan.index.tensors))
    reached.update(plan.index.entered)
    for pickle in checkpoint.pickles.values():
        if any(id(node) not in reached and is_container(node) for node in pickle.discarded):
            plan.find(
                "discarded-call",
                "warning",
                "",
                "The pickle makes a call and throws its result away. torch writes no such thing, "
                "so the file may have been tampered with. The output leaves the call out.",
                "Check where the file came from.",
            )
    for wrapping in checkpoint.wrapping:
        plan.change("container", "", wrapping, "plain file")


def about_output(plan: Plan) -> None:
    rules = plan.target.rules
    for tensor, paths in plan.index.tensors.items():
        for key in (tensor.layout, tensor.target.name):
            if key in rules and (key is tensor.layout or tensor.layout == "strided"):
                rule = rules[key]
                plan.find(rule.code, rule.severity, paths[0], rule.message, rule.help)
    for site in plan.index.calls:
        dtype = array_dtype(site.node)
        if dtype in plan.target.casts:
            plan.find(
                "numpy-float64",
                "note",
                site.path,
                "This numpy array holds 64-bit floats, and was left alone. It loads on a Mac, "
                "but a tensor made from it cannot go to MPS.",
                'If your code makes one, call .astype("float32") on the array first.',
            )
    if not plan.options.strip_prefix:
        _prefixes(plan)


def _prefixes(plan: Plan) -> None:
    advice = "If your model is not wrapped too, convert with --strip-prefix."
    wrapped = [site for site in plan.index.calls if unwrapped(site.node) is not site.node]
    for site in wrapped:
        message = f"The model is inside a {class_of(site.node).rpartition('.')[2]} wrapper."
        plan.find("wrapper-prefix", "note", site.path, message, advice)
    for path, prefix in plan.index.prefixed.items():
        message = f'The keys here have "{prefix}" in them, from DataParallel or torch.compile.'
        plan.find("wrapper-prefix", "note", path, message, advice)
