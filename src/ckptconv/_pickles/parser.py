"""Bytes to graph.

The standard unpickler is not safe even with stub classes: it hashes keys, sizes its memo by an
index from the file, and lets a cached EXT code bypass `find_class`.
"""

from __future__ import annotations

import itertools
import pickle as op
import struct
from functools import partial

from .._errors import ReadError, damaged, truncated
from .._streaming.blobs import Blob
from .machine import Dialect, Machine
from .nodes import Pickle
from .opcodes import RUN, cost_of

_BATCH = 1000  # so many opcodes run before the budget is charged for them


def parse(blob: Blob, start: int, dialect: Dialect) -> Pickle:
    """Read the pickle that begins at `start`."""
    machine = Machine(blob, start, dialect)
    try:
        while _run_batch(machine):
            pass
        return machine.stop()
    except ReadError as error:  # its traceback would keep millions of objects for the collector
        del machine
        raise error.with_traceback(None) from None
    except (struct.error, EOFError):
        raise truncated("inside its pickle") from None
    except (IndexError, KeyError, ValueError):
        if (position := machine.file.tell()) >= blob.size:
            raise truncated("inside its pickle") from None
        raise damaged(f"its pickle is malformed near byte {position:,}") from None


def _run_batch(machine: Machine) -> bool:
    """Returns whether more follows. An unknown opcode is a KeyError."""
    ran = []
    for code in itertools.islice(iter(partial(machine.read, 1), op.STOP), _BATCH):
        RUN[code](machine)
        machine.previous = code
        ran.append(code)
    machine.charge(*cost_of(ran))
    return len(ran) == _BATCH
