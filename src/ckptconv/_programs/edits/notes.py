"""What the summary says of each kind of edit."""

from __future__ import annotations

from typing import NamedTuple


class Note(NamedTuple):
    code: str  # of the fault that it cures
    message: str


DEFINITION = Note("", "")  # of a helper, which is not listed
DEVICE = Note("cuda", "CUDA is taken where there is one, then MPS, then the CPU.")
GUARD = Note("cuda", "A test for CUDA holds for MPS too.")
REFUSAL = Note("cuda", "The program no longer refuses to start without CUDA.")
CUDA_CALL = Note("cuda", "A call that only CUDA takes is made only there.")
BLOCKING = Note("cuda", "Only CUDA gets non_blocking, with which MPS can copy wrong values.")
LOADED = Note("cuda", "A file's CUDA tensors are loaded onto the device.")
FLOAT32 = Note("float64", "Precision changes: float64 becomes float32, on every device.")
FLOAT64_ON_THE_CPU = Note("float64", "A tensor becomes float64 only once it is on the CPU.")
SAME_DEVICE = Note("mixed-devices", "A tensor is put on the device of the one that it meets.")
COPIED_BACK = Note("numpy", "A tensor is copied to the CPU for numpy.")
TYPE_AS = Note("tensor-type", "A tensor takes another's type without naming it.")
GENERATOR = Note(
    "generator-device", "Random numbers change: a generator is made for the right device."
)
