"""What a checkpoint holds, without converting it."""

from __future__ import annotations

import math
from collections import Counter

from .._checkpoint.checkpoint import Archive
from .._checkpoint.imports import beyond_safe
from .._checkpoint.inline import array_dtype
from .._checkpoint.inventory import shown
from .._checkpoint.structure import Role, class_of, device_of, roots, tensor_in
from .._checkpoint.tensors import AnyTensor, Storage, Tensor
from .._checkpoint.walk import Site, Walk
from .._errors import bad_option
from .._options import Options
from .._passes.conversion import Conversion
from .._passes.verdict.source_warnings import report_dangers, report_remarks, survey_source
from .._pickles.nodes import Global, Node, Payload, text_of
from .._results import Inspection, TensorInfo, TreeRow
from .._trees.source import Source
from .steps import opened

_TREE_ROWS = 100_000


def _info(conversion: Conversion, tensor: AnyTensor, paths: tuple[str, ...]) -> TensorInfo:
    paths = tuple(map(conversion.address, paths)) if conversion.part.label else paths
    size = math.prod(tensor.shape) * tensor.dtype.size if type(tensor) is Tensor else 0
    name, aliases = tensor.dtype.name, paths[1:]
    return TensorInfo(paths[0], name, tensor.shape, tensor.location, tensor.layout, size, aliases)


def _summary(node: Node) -> str:
    if (tensor := node.as_tensor() if type(node) is Storage else tensor_in(node)) is not None:
        layout = tensor.location if tensor.layout == "strided" else tensor.layout
        return f"{tensor.dtype.name} {list(tensor.shape)} {layout}"
    if (device := device_of(node)) is not None:
        return f"torch.device({device})"
    if (dtype := array_dtype(node)) is not None:
        return f"numpy array of {dtype.name}"
    if (text := text_of(node)) is not None:
        return repr(text if len(text) <= 50 else text[:47] + "...")
    if node is None or type(node) in (bool, float) or (type(node) is int and abs(node) < 1 << 64):
        return repr(node)
    if isinstance(node, Global):
        return node.full
    if type(node) is Payload:
        return f"{node.type.__name__} of {node.blob.size:,} bytes"
    if type(node) is Archive:
        return f"embedded {node.checkpoint.format.name} archive"
    if isinstance(node, list):
        return f"{class_of(node)} of {len(node) // 2 if class_of(node) == 'dict' else len(node):,}"
    return class_of(node)


def _is_bookkeeping(site: Site) -> bool:
    """Every module has a dozen hook tables and flags."""
    name = site.path.rpartition(".")[2]
    return site.role is Role.PLAIN and name[:1] == "_" and ("hook" in name or "buffers" in name)


def _tree(conversion: Conversion, depth: int) -> list[TreeRow]:
    def enter(site: Site) -> bool:
        leaf = tensor_in(site.node) or array_dtype(site.node) or device_of(site.node)
        return site.depth < depth and not (leaf or site.role is Role.KEY or _is_bookkeeping(site))

    rows = []
    for site in Walk(roots(conversion.checkpoint), conversion.budget, scalars=True, enter=enter):
        hidden = site.role is Role.KEY or (site.role is Role.INNER and site.parent is not None)
        if not hidden and not _is_bookkeeping(site):
            path = shown(conversion.address(site.path))
            rows.append(TreeRow(path, site.depth, _summary(site.node)))
        if len(rows) >= _TREE_ROWS:
            break
    return rows


def inspect(source: Source, depth: int) -> Inspection:
    if depth < 0:
        raise bad_option("--depth cannot be negative. Use 0 or more.")
    with opened(source, Options(), wants_data=False) as work:
        tensors, tree = [], []
        for conversion in work.parts:
            for look in (survey_source, report_remarks, report_dangers):
                look(conversion)
            tensors += [_info(conversion, *item) for item in conversion.inventory.tensors.items()]
            tree += _tree(conversion, depth)
        work.files.confirm_unchanged()
        return Inspection(
            source=str(source),
            format=work.model.format.name,
            size=work.files.size,
            tensors=tensors,
            dtypes=dict(Counter(info.dtype for info in tensors)),
            devices=dict(Counter(info.device for info in tensors)),
            tree=tree,
            findings=work.all_findings,
            imports=beyond_safe(work.imports),
            weights_only=work.weights_only,
            metadata=work.parts[0].checkpoint.metadata,
        )
