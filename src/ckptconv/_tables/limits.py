"""Bounds on what one file may make us do. SECURITY.md lists them for users."""

from __future__ import annotations

from .._errors import ReadError

MIB = 1 << 20

PICKLE_STEPS = 9_000_000  # an instruction that costs more than most counts as several
PICKLE_OBJECTS = 4_000_000
PICKLE_TENSORS = 400_000
PICKLE_TEXT_BYTES = 100 * MIB
DEPTH = 5_000
PATH_CHARACTERS = 100_000_000
JSON_DEPTH = 64
ALIASES = 64
DIMENSIONS = 32
NESTED_CONTAINERS = 4
NESTED_PICKLES = 32
ZIP_MEMBERS = 400_000  # where a state dict meets PICKLE_TENSORS, but found far sooner
DIRECTORY_BYTES = 32 * MIB
HEADER_BYTES = 95 * MIB  # safetensors itself takes 100,000,000
HEADER_TENSORS = 650_000
INDEX_BYTES = 320 * MIB
MODEL_TENSORS = 3_200_000
MODEL_BUDGETS = 10  # how many files' worth of instructions and objects a whole model may have
SCRIPT_BYTES = 32 * MIB
STATE_DICT_NAMES = 500_000

# Decompressed data and outputs may reach FREE_BYTES plus GROWTH times the bytes they came from.
FREE_BYTES = 512 * MIB
GROWTH = 100


def exceeded(what: str) -> ReadError:
    return ReadError(
        "limit",
        f"The file is past a safety limit: {what}. Checkpoints are rarely like this unless they "
        "are damaged or built to exhaust a reader. If you trust it, load it in Python and save "
        "only the tensors that you need.",
    )


def unreadable(what: str) -> ReadError:
    return ReadError(
        "limit",
        f"The output would be past a safety limit, and could not be read again: {what}. Write it "
        "as a folder of shards, with --max-shard-size, or leave some tensors out with --drop.",
    )


def check_growth(what: str, size: int, origin: int) -> None:
    if size > FREE_BYTES + GROWTH * origin:
        raise exceeded(f"{what} would grow from {origin:,} to {size:,} bytes or more")


class Budget:
    """The pickle work that one file has cost, shared by everything nested in it."""

    def __init__(self) -> None:
        self.steps = 0
        self.objects = 0
        self.text = 0
        self.tensors = 0
        self.names = 0  # the characters in the names of a sharded model's tensors

    def spend(self, steps: int = 0, objects: int = 0, text: int = 0) -> None:
        self.steps += steps
        self.objects += objects
        self.text += text
        if self.steps > PICKLE_STEPS:
            raise exceeded(f"its pickle has more than {PICKLE_STEPS:,} instructions")
        if self.objects > PICKLE_OBJECTS:
            raise exceeded(f"its pickle has more than {PICKLE_OBJECTS:,} objects")
        if self.text > PICKLE_TEXT_BYTES:
            raise exceeded(f"its pickle has more than {PICKLE_TEXT_BYTES // MIB} MiB of structure")

    def spend_on_tensor(self, has_own_member: bool) -> None:
        """ZIP_MEMBERS already bounds tensors with a member each, so those get a discount."""
        self.tensors += 1
        if self.tensors > PICKLE_TENSORS:
            raise exceeded(f"its pickle has more than {PICKLE_TENSORS:,} tensors")
        if has_own_member:  # about two thirds of what a plain tensor's opcodes cost
            self.steps -= 26
            self.objects -= 12
