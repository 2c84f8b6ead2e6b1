"""--tied once: a weight that has several names keeps only its first."""

from __future__ import annotations

from ..._checkpoint.structure import entries, tensor_in
from ..._checkpoint.tensors import Tensor
from ..._checkpoint.walk import join, key_text
from ..._pickles.nodes import Dict
from ..conversion import Conversion


def keep_first_names(conversion: Conversion) -> None:
    items = entries(conversion.checkpoint.root)
    if conversion.options.tied != "once" or items is None:
        return
    kept, seen = Dict(), set[object]()
    for key, value in zip(items[::2], items[1::2], strict=True):
        t = tensor_in(value)
        if type(t) is Tensor and t.end > t.offset:
            data = t.storage, t.dtype, t.offset, t.shape, t.stride, t.conj, t.neg
            if data in seen:
                conversion.omitted.append(join(conversion.path, key_text(key, 0)))
                continue
            seen.add(data)
        kept += key, value
    items[:] = kept
    conversion.is_edited = True
