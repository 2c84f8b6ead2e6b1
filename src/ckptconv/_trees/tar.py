"""A tar archive as a tree of lazy blobs."""

from __future__ import annotations

import tarfile
from collections.abc import Set

from .._errors import damaged, truncated
from .._streaming.blobs import Blob, BlobFile
from .tree import Entry, Kind, Tree


def read_tar(blob: Blob, whole_with: Set[str]) -> Tree:
    """An archive that has the files `whole_with` needs no closing blocks."""
    entries: list[Entry] = []
    names: set[str] = set()
    try:
        with tarfile.TarFile(fileobj=BlobFile(blob), encoding="utf-8") as archive:
            for info in archive:
                if info.size < 0 or info.sparse is not None or info.name in names:
                    raise damaged(f"the member {info.name} is not valid, or appears twice")
                if info.offset_data + info.size > blob.size:
                    raise truncated(f"inside the member {info.name}")
                entries.append(_entry(blob, info))
                if info.isreg():
                    names.add(info.name)
            rest = blob.after(archive.offset)
    except (tarfile.TarError, OSError, ValueError, IndexError, RecursionError) as error:
        if blob.size % tarfile.RECORDSIZE:
            raise truncated("inside the tar archive") from None
        raise damaged(f"it is not a valid tar archive ({error})") from None
    if not names >= whole_with and (not rest.size or blob.size % tarfile.BLOCKSIZE):
        raise truncated("inside the tar archive")
    if not rest.is_padding():  # tarfile takes a bad header for the end of the archive
        raise damaged(f"the tar header after {len(entries):,} members is not valid")
    return Tree(entries)


def _entry(blob: Blob, info: tarfile.TarInfo) -> Entry:
    if info.isreg():
        return Entry(info.name, Kind.FILE, blob.slice(info.offset_data, info.size), info)
    return Entry(info.name, Kind.FOLDER if info.isdir() else Kind.OTHER, None, info)
