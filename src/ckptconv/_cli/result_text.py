"""The text of `inspect` and `diff`."""

from __future__ import annotations

from collections.abc import Iterator

from .._results import Diff, Inspection, TensorDiff, TreeRow
from .findings_text import findings_text
from .terminal import Line, count, size, some, table

_SIBLINGS = 20
_ROWS = 20
_METADATA_ROWS = 50


def _tree_rows(tree: list[TreeRow], everything: bool) -> Iterator[list[str]]:
    parents: list[tuple[str, int]] = []  # by depth, a path and its children so far

    def close(depth: int) -> Iterator[list[str]]:
        while len(parents) > depth:
            hidden = parents.pop()[1] - _SIBLINGS
            if hidden > 0 and not everything and all(n <= _SIBLINGS for _, n in parents):
                yield ["  " * (len(parents) + 1) + f"and {hidden:,} more", "(--all shows them)"]

    for row in tree:
        yield from close(row.depth)
        label = row.path
        if parents:
            parents[-1] = parents[-1][0], parents[-1][1] + 1
            label = label.removeprefix(parents[-1][0]).removeprefix(".").removeprefix(":")
        if everything or all(seen <= _SIBLINGS for _, seen in parents):
            yield ["  " * row.depth + label, row.summary]
        parents.append((row.path, 0))
    yield from close(0)


def _metadata(metadata: dict[str, str], everything: bool) -> Iterator[Line]:
    """Trainers keep whole tables and logs there, so only --json gives each value whole."""
    rows = [[_shortened(key), _shortened(value)] for key, value in sorted(metadata.items())]
    shown = rows if everything else rows[:_METADATA_ROWS]
    if rows:
        yield from (Line(head="Metadata:"), *table(shown))
    if len(shown) < len(rows):
        yield Line(f"  and {len(rows) - len(shown):,} more (--all shows them)")


def _shortened(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."


def inspection_text(result: Inspection, everything: bool) -> Iterator[Line]:
    about = f": {result.format}, {size(result.size)}, {count(len(result.tensors), 'tensor')}"
    yield from (Line(about, result.source), Line())
    yield from table(list(_tree_rows(result.tree, everything)))
    yield Line()
    rows = []
    for dtype, number in result.dtypes.items():
        tensors = [tensor for tensor in result.tensors if tensor.dtype == dtype]
        total = size(sum(tensor.bytes for tensor in tensors))
        rows.append([dtype, count(number, "tensor"), total, some([t.path for t in tensors], 1)])
    if rows:
        devices = [f"{device} ({number:,})" for device, number in result.devices.items()]
        yield from (Line(head="Dtypes:"), *table(rows), Line(f" {some(devices, 10)}", "Devices:"))
    yield from _metadata(result.metadata, everything)
    imports = some(result.imports, len(result.imports) if everything else 20)
    yield Line(f" {imports or 'nothing beyond torch'}", "Imports:", wrap=2)
    yield Line(f" {'yes' if result.weights_only else 'no'}", "Loads with weights_only=True:")
    yield from findings_text(result.findings)


def _difference(row: TensorDiff) -> list[str]:
    dtype = row.dtype_a if row.dtype_a == row.dtype_b else f"{row.dtype_a} -> {row.dtype_b}"
    if row.shape_a != row.shape_b:
        return [row.path, dtype, f"shape {list(row.shape_a)} -> {list(row.shape_b)}"]
    if row.mismatched is None:
        return [row.path, dtype, "another layout or quantization"]
    parts = [f"{row.mismatched:,} off"] if row.mismatched else []
    if row.max_abs_error:
        parts.append(f"max error {row.max_abs_error:.2g} (rel {row.max_rel_error:.2g})")
    return [row.path, dtype, ", ".join(parts) or "same values"]


def diff_text(result: Diff) -> Iterator[Line]:
    verdict, colour = ("Same:", "green") if result.equal else ("Different:", "red")
    yield Line(f" {result.a} and {result.b}", verdict, colour)
    if result.compared == "state-dict":
        yield Line("One is a state dict, so only the weights of the other were compared.")
    sections = {"Removed": [[p] for p in result.removed], "Added": [[p] for p in result.added]}
    for title, rows in (("Changed", result.changed), ("Within tolerance", result.within_tolerance)):
        ordered = sorted(rows, key=lambda r: (r.mismatched is not None, -(r.max_abs_error or 0)))
        sections[title] = [_difference(row) for row in ordered]
    for title, cells in sections.items():
        if cells:
            yield from (Line(), Line(f" {count(len(cells), 'tensor')}", f"{title}:"))
            yield from table(cells[:_ROWS])
        if len(cells) > _ROWS:
            yield Line(f"  and {len(cells) - _ROWS:,} more (--json lists them)")
    if result.files:
        yield from (Line(), Line(f" {some(result.files, _ROWS)}", "Other files that differ:"))
    yield from (Line(), Line(f"{count(result.identical, 'tensor')} identical."))
