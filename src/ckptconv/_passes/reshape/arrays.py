"""In a file that has no tensors, the numpy arrays are the weights."""

from __future__ import annotations

from ..._checkpoint.inline import array_dtype, tensor_from_array
from ..._checkpoint.inventory import take_inventory
from ..._checkpoint.structure import Role, roots
from ..._checkpoint.tensors import Tensor
from ..conversion import Conversion


def take_arrays_as_weights(conversion: Conversion) -> None:
    if conversion.flat:
        make_tensors(conversion)


def make_tensors(conversion: Conversion) -> None:
    if conversion.inventory.tensors:
        return
    made: dict[int, Tensor] = {}
    for site in conversion.inventory.calls:
        if (dtype := array_dtype(site.node)) is not None and site.role is not Role.KEY:
            if id(site.node) not in made:
                made[id(site.node)] = tensor_from_array(site.node, dtype, "cpu", conversion.files)
                made[id(site.node)].path = site.path
            conversion.replace(site, made[id(site.node)])
    if made:
        conversion.inventory = take_inventory(roots(conversion.checkpoint), conversion.budget)
        conversion.from_arrays = True
