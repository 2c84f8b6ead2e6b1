"""Files that people take for checkpoints: what each one is, and what to do with it."""

from __future__ import annotations

import codecs
import pickle
import re
from collections.abc import Collection
from typing import NoReturn

from .._errors import ReadError
from .._streaming.blobs import Blob
from .._trees.source import Input
from .reader import Reader

_EXPORT_AGAIN = "Convert the PyTorch checkpoint that it was made from, if you can get it."
_UNPACK = "Unpack it and convert the checkpoint inside."
_KINDS = {
    "empty": ("empty (0 bytes)", "The download or the save failed: get it again."),
    "zeros": (
        "filled with zeros at its start",
        "A download reserved the space and did not finish: get it again.",
    ),
    "html": (
        "a web page",
        "The link led to a sign-in, warning or error page. Open it in a browser and use the "
        "page's own download button.",
    ),
    "onnx": ("an ONNX model", f"Run it with onnxruntime. {_EXPORT_AGAIN}"),
    "gguf": ("a GGUF model", "Run it with llama.cpp, which uses a Mac's GPU as it is."),
    "keras": ("a Keras or HDF5 file", "Open it with keras.models.load_model or h5py."),
    "numpy": (
        "a numpy file (.npz or .npy)",
        'Open it with numpy.load, and call .astype("float32") before making tensors.',
    ),
    "joblib": ("a joblib file", "If you trust it, open it with joblib.load."),
    "pt2": (
        "a torch.export program (.pt2)",
        f"Its graph fixes its dtypes, so export it again in float32. {_EXPORT_AGAIN}",
    ),
    "torch-package": (
        "a torch.package archive",
        "If you trust it, open it with torch.package.PackageImporter, save the model's "
        "state_dict() and convert that.",
    ),
    "distributed": (
        "a part of a distributed checkpoint",
        "To join one, name its folder, unpacked, with its hidden .metadata and its .distcp files.",
    ),
    "old-torchscript": (
        "TorchScript in the model.json format of torch 1.2 and before",
        "Current torch cannot load it. Load and save it again with torch 1.3 or 1.4.",
    ),
    "lua": (
        "a file of Lua Torch (Torch7), which came before PyTorch",
        "Read it with the torchfile package, and save its arrays with torch.save.",
    ),
    "compressed": ("an archive that is neither zip, tar nor gzip", _UNPACK),
    "text": (
        "text",
        "Check that this is the weights file, and not its config or an error message.",
    ),
    "unknown": ("in no format that ckptconv knows", "Check where it came from, or get it again."),
}
_ZLIB_HEADS = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
_MAGIC = {
    b"GGUF": "gguf",
    b"\x89HDF": "keras",
    b"\x93NUMPY": "numpy",
    **dict.fromkeys(_ZLIB_HEADS, "joblib"),
    b"ZF0x": "joblib",
    b"]\0\0": "joblib",  # LZMA
    **dict.fromkeys((b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!"), "compressed"),
    b"\x28\xb5\x2f\xfd": "compressed",  # Zstandard
    b"\x04\x22\x4d\x18": "compressed",  # LZ4
}
_PATTERNS = {
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": "onnx",  # its version, then a field
    rb"[\x03\x04]\0\0\0\x01\0\0\0|[34]\n1\n\d+\n": "lua",  # its first table or object
}
_MEMBERS = {
    "archive_format": "pt2",
    "serialized_exported_program.json": "pt2",
    ".data/extern_modules": "torch-package",
    "model.json": "old-torchscript",
    "model.weights.h5": "keras",
}


def refusal(kind: str) -> ReadError:
    what, advice = _KINDS[kind]
    return ReadError(
        "not-a-checkpoint",
        f"This is not a checkpoint that ckptconv converts: it is {what}. {advice}",
    )


def refusal_by_head(head: bytes) -> ReadError | None:
    """For a file that its first bytes give away."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if not head:
        return refusal("empty")
    if len(head) >= 64 and not any(head):
        return refusal("zeros")
    if text.startswith(b"version https://git-lfs"):
        size = re.search(rb"size (\d{1,18})", text)
        expected = f" of {int(size[1]):,} bytes" if size else ""
        return ReadError(
            "not-a-checkpoint",
            f"This is a Git LFS pointer, standing in for the real file{expected}. Run "
            "`git lfs install` and `git lfs pull` in the repository, or download the file itself.",
        )
    if re.match(rb"<(!doctype|\?xml|!--|[a-z][a-z1-6]*[\s>])", text):
        return refusal("html")
    for pattern, kind in _PATTERNS.items():
        if re.match(pattern, head):
            return refusal(kind)
    return next((refusal(kind) for magic, kind in _MAGIC.items() if head.startswith(magic)), None)


def unrecognised(head: bytes) -> ReadError:
    text = head.decode("utf-8", "ignore")
    readable = len(text) > len(head) // 2 and "".join(text.split()).isprintable()
    return refusal("text" if readable else "unknown")


def refuse_members(names: Collection[str]) -> None:
    """Refuse an archive by the names of its members, taken from its top folder."""
    for name, kind in _MEMBERS.items():
        if name in names and (name != "model.json" or "version" in names):
            raise refusal(kind)
    if names and all(name.endswith(".npy") for name in names):
        raise refusal("numpy")
    if any(name.endswith(".distcp") for name in names):
        raise refusal("distributed")


def refuse_pickle(names: Collection[str]) -> None:
    if "torch.distributed.checkpoint.metadata.Metadata" in names:
        raise refusal("distributed")
    if any(name.startswith("joblib.numpy_pickle") for name in names):
        raise refusal("joblib")


def is_joblib(blob: Blob) -> bool:
    """For a pickle that does not parse: joblib breaks it up with raw arrays, anywhere in it."""
    head = blob.read(0, 16)
    if not head.startswith(pickle.PROTO) or b"\x8a\x0a\x6c\xfc" in head:  # torch's own magic number
        return False
    return blob.contains(b"joblib.numpy_pickle")


def _is_distributed(found: Input) -> bool:
    """By the .distcp files alone: .metadata is hidden, so a copy may well lack it."""
    names = [entry.name for entry in found.folder.top()] if found.folder else [found.name]
    return any(name.endswith(".distcp") for name in names)


def _refuse_distributed(*_: object) -> NoReturn:
    raise refusal("distributed")


def _refuse(found: Input, _: object) -> NoReturn:
    raise refusal_by_head(found.head) or unrecognised(found.head)


DISTRIBUTED = Reader(_is_distributed, _refuse_distributed)
READER = Reader(lambda found: refusal_by_head(found.head) is not None, _refuse)
