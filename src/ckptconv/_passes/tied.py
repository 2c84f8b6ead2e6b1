"""--tied once: a weight that has several names keeps only its first."""

from __future__ import annotations

from .._checkpoint.structure import values_of
from .._checkpoint.tensors import Tensor
from .._checkpoint.walk import join
from .._pickles.nodes import Dict
from .conversion import Conversion


def keep_first_names(conversion: Conversion) -> None:
    if conversion.options.tied != "once" or not conversion.flat:
        return
    root, kept, seen = conversion.checkpoint.root, Dict(), set[object]()
    for name, t in values_of(root).items():
        is_dense = type(t) is Tensor and t.end > t.offset
        data = (
            (t.storage, t.dtype, t.offset, t.shape, t.stride, t.conj, t.neg) if is_dense else name
        )
        if data in seen:
            conversion.omitted.append(join(conversion.path, name))
        else:
            kept += name, t
        seen.add(data)
    root[:] = kept
