"""Every code of finding and every kind of change. A test holds docs/findings.md to these."""

from __future__ import annotations

from typing import NamedTuple

BLOCKER, WARNING, NOTE = SEVERITIES = ("blocker", "warning", "note")


class Usual(NamedTuple):
    """What a finding says unless its pass knows better. The pass fills in each `{blank}`."""

    severity: str
    advice: str
    varies: bool = False  # its message differs from place to place, but one is printed for all
    warns_on_load: bool = False  # `load` has no report, so it gives a Python warning
    in_batches: bool = False  # a note that a run over many files prints too


_ON_CPU = "Or run it on the CPU: convert with --target cpu."
BEFORE_UPDATING = "From torch 2.15, MPS needs macOS 15: on macOS 14, keep to torch 2.14."

FINDINGS = {
    "quantized": Usual(BLOCKER, f"Convert with --dequantize. {_ON_CPU}"),
    "compressed-sparse": Usual(
        BLOCKER, f"Load it on the CPU and call .to_dense() or .to_sparse_coo() on it. {_ON_CPU}"
    ),
    "unsupported-dtype": Usual(
        BLOCKER,
        f"If it is quantized, try --dequantize, or get the model's 16-bit weights. {_ON_CPU}",
    ),
    "scaled-float8": Usual(BLOCKER, "Convert with --dequantize."),
    "overflow": Usual(
        BLOCKER,
        "{wider}To accept the loss, use --on-overflow clamp or --on-overflow inf.",
        varies=True,
        warns_on_load=True,
    ),
    "device-generator": Usual(
        BLOCKER, "Leave it out with --drop, and seed a new one after loading."
    ),
    "unwritable-tensor": Usual(BLOCKER, "{instead}, or leave it out with --drop."),
    "script-literal": Usual(
        BLOCKER,
        "Script or trace the model again in float32 on the CPU, or take only its weights with "
        "--state-dict. --best-effort writes the file with this left as it is.",
        varies=True,
    ),
    "script-range": Usual(
        BLOCKER,
        "Script or trace the model again in {dtype}, or take only its weights with --state-dict. "
        "If the number never meets a tensor, it is harmless{then}.",
        varies=True,
    ),
    "nested-tensor": Usual(
        BLOCKER, f"Load it on the CPU and pad it with .to_padded_tensor(0). {_ON_CPU}"
    ),
    "too-many-dimensions": Usual(
        BLOCKER, f"Load it on the CPU and reshape it, or leave it out with --drop. {_ON_CPU}"
    ),
    "no-data": Usual(BLOCKER, "Ask for the whole model. {how}"),
    "one-rank": Usual(BLOCKER, "Get the whole model, or join the parts first. {how}"),
    "needs-cluster": Usual(BLOCKER, "Take the model out of it with --strip-prefix."),
    "old-layer": Usual(
        BLOCKER,
        "Take its weights with --state-dict, and load them into a model that you build from its "
        "code. If the layer is never used, --best-effort writes the file as it is.",
        varies=True,
    ),
    "script-precision": Usual(
        WARNING,
        "Compare its outputs with the source's. To leave the code alone, convert without --dtype "
        "and cast the module after loading it.",
    ),
    "config-dtype": Usual(
        WARNING,
        '{first}change this to "{dtype}" in a copy.',
    ),
    "config-quantized": Usual(WARNING, "{first}remove that from a copy."),
    "dangerous-import": Usual(
        WARNING, "Unless you trust this file, take only its weights: use --format safetensors."
    ),
    "discarded-call": Usual(WARNING, "Check where the file came from."),
    "float8-widened": Usual(WARNING, "Check that the model still fits in your memory."),
    "underflow": Usual(
        WARNING,
        "{wider}It matters only if the model divides by them or takes their logarithm.",
        varies=True,
    ),
    "large-integers": Usual(
        WARNING,
        "{keep}If they are ids or counts, save them as int64. If times, subtract the first one.",
        varies=True,
        warns_on_load=True,
    ),
    "other-weights": Usual(WARNING, "For these, convert with --select {path}.", warns_on_load=True),
    "state-dict-uncertain": Usual(
        WARNING,
        "If load_state_dict objects, convert to a whole .pt and call the model's state_dict().",
        warns_on_load=True,
    ),
    "not-a-number": Usual(
        WARNING,
        "The cast is not the cause. If the model gives NaN or black images, get another copy of "
        "it, or an earlier checkpoint.",
        varies=True,
        warns_on_load=True,
    ),
    "coarse-table": Usual(WARNING, "Spare it with --keep, and check that the model still runs."),
    "unread-bytes": Usual(
        WARNING, "If loading fails there, save that value again as an ordinary part of the file."
    ),
    "trailing-bytes": Usual(WARNING, "Keep the source if they matter."),
    "misleading-name": Usual(
        WARNING,
        "Give -o a name that ends in .pt or .safetensors. For another format, export the "
        "model with that format's own tools.",
    ),
    "not-converted": Usual(WARNING, "If you need it on a Mac too, convert it by itself."),
    "missing-part": Usual(
        WARNING, "If the model needs it, download it and convert again.", varies=True
    ),
    "link-left-out": Usual(
        WARNING,
        "If the model needs it, put the file itself in the source folder and convert again.",
    ),
    "mobile-bytecode": Usual(
        WARNING, "Load the output with torch.jit.load; _save_for_lite_interpreter makes it again."
    ),
    "minimum-version": Usual(NOTE, f"With older ones, keep it on the CPU. {BEFORE_UPDATING}"),
    "unregistered-tensor": Usual(
        NOTE, '{first} Or load with map_location="mps", which moves every tensor.'
    ),
    "buffer-may-be-hidden": Usual(
        NOTE, "Read it once after loading. If it is not the tensor, leave out --register-buffers."
    ),
    "device-string": Usual(
        NOTE,
        'If the code moves things there, set it to "mps" or "cpu" after loading.',
        varies=True,
    ),
    "enum-value": Usual(
        NOTE, "If the code uses it on tensors, choose the member for {value} after loading."
    ),
    "dtype-spared": Usual(NOTE, "If it is an ordinary weight, cast it after loading."),
    "numpy-float64": Usual(
        NOTE, 'If your code makes one, call .astype("float32") on the array first.'
    ),
    "rng-state": Usual(
        NOTE, "Load without map_location, or with ckptconv.load, which leaves it on the CPU."
    ),
    "wrapper-prefix": Usual(NOTE, "If your model is not wrapped too, convert with --strip-prefix."),
    "part-of-model": Usual(NOTE, "For the whole model: {command}", in_batches=True),
    "offline": Usual(NOTE, "If the output lacks a file, convert again without HF_HUB_OFFLINE."),
    "prefix-kept": Usual(NOTE, "For that part alone, without its prefix, use --select {path}."),
    "numpy-scalar": Usual(NOTE, "Convert the file, which makes it a Python number."),
    "mps-not-tried": Usual(NOTE, "In a virtual machine, MPS seldom works: use the CPU there."),
    "script-device": Usual(
        NOTE,
        'If that mixes devices, use ckptconv.load(path, "mps", weights_only=False), which writes '
        "the device into the code.",
    ),
}

CHANGES = {  # each kind, and what the text counts them as
    "dtype": "tensor",
    "dequantize": "tensor",
    "device": "device tag",
    "type": "type name",
    "class": "class name",
    "container": "container",
    "code": "code literal",
    "config": "setting",
    "prefix": "name",
    "rename": "name",
    "buffer": "tensor",
    "attribute": "attribute",
    "number": "number",
}
