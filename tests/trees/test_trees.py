"""A folder, a zip and a tar give the same kind of tree, and an archive's loses nothing."""

import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from ckptconv._streaming.files import reading
from ckptconv._trees.folder import Folder
from ckptconv._trees.tar import read_tar
from ckptconv._trees.tree import Kind
from ckptconv._trees.zip import read_zip

FILES = {"z.txt": b"z", "sub/._a.pt": b"litter", "sub/a.pt": b"a", ".DS_Store": b""}


def as_zip(files):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sub/", b"")
        for name, data in FILES.items():
            archive.writestr(name, data)
    return read_zip(files.open(Path("a.zip")), files)


def as_tar(files):
    with tarfile.open("a.tar", "w") as archive:
        for name, kind in (("./sub", tarfile.DIRTYPE), ("link", tarfile.SYMTYPE)):
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, "/elsewhere"
            archive.addfile(info)
        for name, data in FILES.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return read_tar(files.open(Path("a.tar")), whole_with={"absent"})


def as_folder(_):
    os.makedirs("top/sub")
    for name, data in FILES.items():
        Path("top", name).write_bytes(data)
    os.symlink("sub", "top/link")
    return Folder(Path("top"))


ORDERS = {
    as_zip: ["sub/", *FILES],
    as_tar: ["./sub", "link", *FILES],
    as_folder: [".DS_Store", "link", "sub", "z.txt", "sub/._a.pt", "sub/a.pt"],
}


@pytest.mark.parametrize("make", ORDERS)
def test_entries_keep_their_order_names_folders_and_litter(make):
    with reading() as files:
        tree = make(files)
        assert [entry.name for entry in tree.walk()] == ORDERS[make]
        held = {e.name: e.open(files).read(0, 99) for e in tree.walk() if e.kind is Kind.FILE}
    assert held == FILES
    assert {e.name for e in tree.walk() if e.is_litter} == {"sub/._a.pt", ".DS_Store"}
    assert {e.name for e in tree.top() if e.kind is Kind.FILE} == {"z.txt", ".DS_Store"}
    assert tree.has_file("sub/a.pt") and not tree.has_file("sub")
