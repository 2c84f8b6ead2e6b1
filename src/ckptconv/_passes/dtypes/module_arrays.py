"""Casts the numpy arrays that a module keeps."""

from __future__ import annotations

from ..._checkpoint.inline import array_dtype, refill_array, tensor_from_array
from ..._checkpoint.structure import Role, entries, roots
from ..._checkpoint.walk import Site, Walk
from ..._report import Change
from ..._streaming.engine import write_sections
from ..._streaming.sections import Stream
from ..._tables.dtypes import DType
from ..conversion import Conversion


def cast_arrays(conversion: Conversion) -> None:
    """A module makes tensors of its own arrays as it runs. Any other array is only data."""
    casts = conversion.target.casts
    wide = [site for site in conversion.inventory.calls if array_dtype(site.node) in casts]
    owned = _held_by_modules(conversion) if wide else set()
    for site in wide:
        if (dtype := array_dtype(site.node)) is None or dtype not in casts:
            continue  # it has been cast under another name
        if id(site.node) in owned:
            _cast_array(conversion, site, dtype)
        else:
            message = (
                "This numpy array holds 64-bit floats, and was left alone. It loads on a Mac, but "
                "a tensor made from it cannot go to MPS."
            )
            conversion.find("numpy-float64", site.path, message)


def _held_by_modules(conversion: Conversion) -> set[int]:
    """Their plain attributes, and whatever is in those that are lists, tuples or dicts."""
    held: set[int] = set()
    for site in Walk(roots(conversion.checkpoint), conversion.budget):
        is_collection = isinstance(site.parent, list) or entries(site.parent) is not None
        if site.role is Role.PLAIN or (is_collection and id(site.parent) in held):
            held.add(id(site.node))
    return held


def _cast_array(conversion: Conversion, site: Site, dtype: DType) -> None:
    """Its data is a part of the pickle, so it is cast now, and not as the output is written."""
    tensor = tensor_from_array(site.node, dtype, "cpu", conversion.files)
    tensor.target = conversion.target.casts[dtype]
    change = Change("dtype", site.path, dtype.name, tensor.target.name, shape=tensor.shape)
    conversion.changes.append(change)
    if conversion.only_checks:
        return
    streams = [Stream(tensor.storage.blob, dtype, tensor.target, tensor.storage.big_endian)]
    clamps = conversion.options.clamps
    data = conversion.files.spool.written(lambda to: write_sections(streams, to, clamps))
    refill_array(site.node, tensor.target, data, conversion.files)
    tensor.streams = streams
    conversion.casts.append(tensor)
    conversion.cast_changes.append(change)
