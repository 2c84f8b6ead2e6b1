"""Every code of finding and every kind of change. A test holds docs/findings.md to these."""

from __future__ import annotations

from typing import NamedTuple

BLOCKER, WARNING, NOTE = SEVERITIES = ("blocker", "warning", "note")


class Usual(NamedTuple):
    """What a finding says unless its pass knows better. The pass fills in each `{blank}`."""

    severity: str
    advice: str  # a blocker's names no flag: it follows those of its `ways` that work
    ways: tuple[str, ...] = ()  # in WAYS. The first that works is the closing command
    varies: bool = False  # its message differs from place to place, but one is printed for all
    warns_on_load: bool = False  # `load` has no report, so it gives a Python warning
    in_batches: bool = False  # a note that a run over many files prints too


BEFORE_UPDATING = "From torch 2.15, MPS needs macOS 15: on macOS 14, keep to torch 2.14."

OTHER_WEIGHTS = "Get the model's float16 or bfloat16 weights."
DEQUANTIZE = ("dequantize", "plain-weights")
_EXPORT_AGAIN = "Script or trace the model again in float32 on the CPU."

FINDINGS = {
    "quantized": Usual(BLOCKER, OTHER_WEIGHTS, DEQUANTIZE),
    "compressed-sparse": Usual(
        BLOCKER, "Load it on the CPU and call .to_dense() or .to_sparse_coo() on it.", ("cpu",)
    ),
    "unsupported-dtype": Usual(BLOCKER, OTHER_WEIGHTS, ("dequantize", "cpu")),
    "scaled-float8": Usual(BLOCKER, OTHER_WEIGHTS, DEQUANTIZE),
    "overflow": Usual(
        BLOCKER,
        "Scale the values down before saving them.",
        ("cpu", "clamp"),
        varies=True,
        warns_on_load=True,
    ),
    "underflow": Usual(
        BLOCKER,
        "Raise them above 1e-38 before saving them.",
        ("cpu", "round"),
        varies=True,
    ),
    "large-integers": Usual(
        BLOCKER,
        "Save ids and counts as int64, and times as their distance from the first.",
        ("cpu", "drop", "round"),
        varies=True,
        warns_on_load=True,
    ),
    "device-generator": Usual(
        BLOCKER, "Save the checkpoint without it, and seed a new one after loading.", ("drop",)
    ),
    "fixed-device": Usual(
        BLOCKER,
        "Change the model's code to take its device from a weight, and save it again.",
        ("weights", "cpu"),
        varies=True,
    ),
    "enum-value": Usual(
        BLOCKER, "Save the model with the member for {value}.", ("weights", "best-effort")
    ),
    "unwritable-tensor": Usual(BLOCKER, "Save it as an ordinary tensor.", ("whole", "drop")),
    "script-literal": Usual(BLOCKER, _EXPORT_AGAIN, ("weights", "best-effort"), varies=True),
    "script-operator": Usual(BLOCKER, _EXPORT_AGAIN, ("weights",), varies=True),
    "script-range": Usual(
        BLOCKER,
        "Script or trace the model again in {dtype}. If the number never meets a tensor, it is "
        "harmless.",
        ("own-dtype", "weights", "best-effort"),
        varies=True,
    ),
    "script-precision": Usual(
        BLOCKER, "Script or trace the model again in {dtype}.", ("own-dtype", "weights")
    ),
    "mobile-bytecode": Usual(BLOCKER, "Export it for mobile again in float32.", ("pt",)),
    "nested-tensor": Usual(
        BLOCKER, "Load it on the CPU and pad it with .to_padded_tensor(0).", ("cpu",)
    ),
    "too-many-dimensions": Usual(BLOCKER, "Load it on the CPU and reshape it.", ("cpu", "drop")),
    "no-data": Usual(BLOCKER, "Ask for the whole model. {how}"),
    "one-rank": Usual(BLOCKER, "Get the whole model, or join the parts first. {how}"),
    "needs-cluster": Usual(BLOCKER, "Save the model's .module instead.", ("unwrap",)),
    "old-layer": Usual(
        BLOCKER,
        "Open it with the torch that saved it, and save its state_dict().",
        ("weights", "best-effort"),
        varies=True,
    ),
    "dangerous-import": Usual(BLOCKER, "Check where the file came from.", ("weights",)),
    "unread-bytes": Usual(
        BLOCKER, "Save that value again as an ordinary part of the file.", ("drop", "best-effort")
    ),
    "trailing-bytes": Usual(BLOCKER, "Save each checkpoint to its own file.", ("best-effort",)),
    "not-converted": Usual(
        BLOCKER, "Put a sound, converted copy in its place.", ("drop",), varies=True
    ),
    "missing-part": Usual(BLOCKER, "Download or copy the model again, whole.", varies=True),
    "float8-widened": Usual(WARNING, "Check that the model still fits in your memory."),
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
    "minimum-version": Usual(NOTE, f"With older ones, keep it on the CPU. {BEFORE_UPDATING}"),
    "unregistered-tensor": Usual(
        NOTE, "The line that convert prints moves it. If you load the file another way, {then}."
    ),
    "buffer-may-be-hidden": Usual(
        NOTE, "Read it once after loading. If it is not the tensor, leave out --register-buffers."
    ),
    "device-string": Usual(
        NOTE,
        'If the code moves things there, set it to "mps" or "cpu" after loading.',
        varies=True,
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
    "remembered-cpu": Usual(
        NOTE, 'Load it with ckptconv.load(path, "mps", weights_only=False), which moves this too.'
    ),
}

CHANGES = {  # each kind, and what the text counts them as
    "dtype": "tensor",
    "dequantize": "tensor",
    "device": "device tag",
    "call": "call",
    "file": "file",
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
