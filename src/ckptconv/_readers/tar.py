"""Tar files: torch 0.1's own format, or an archive that holds a checkpoint."""

from __future__ import annotations

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.dialect import Context
from .._checkpoint.model import Model
from .._streaming.files import Files
from .._tables.formats import Format
from .._trees.source import Input
from . import archive
from .reader import Reader

_MAGIC, _MAGIC_AT = b"ustar", 257


def _read(found: Input, context: Context) -> Checkpoint | Model:
    from .._trees.tar import read_tar  # tarfile is slow to import, and seldom needed
    from . import torch_tar

    tree = read_tar(found.blob, whole_with=torch_tar.MEMBERS)
    members = archive.members_of(tree.walk(), context.files)
    if members.keys() >= torch_tar.MEMBERS:
        return torch_tar.read(members, context)
    return archive.read(tree.walk(), "tar", context)


def sniff(found: Input, files: Files) -> Format | None:
    """Safetensors inside a tar come out as a .pt unless the user asks otherwise."""
    from .._trees.tar import read_tar
    from . import torch_tar

    members = archive.members_of(read_tar(found.blob, torch_tar.MEMBERS).walk(), files)
    kind = None if members.keys() >= torch_tar.MEMBERS else archive.sniff(members)
    return kind._replace(flag=None) if kind else None


READER = Reader(lambda found: found.head.startswith(_MAGIC, _MAGIC_AT), _read, sniff)
