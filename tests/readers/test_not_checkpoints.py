"""Files that are taken for checkpoints: each is named, with a next step, and nothing is written."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import files_in, plain_pickle, run, save, write_zip

import ckptconv

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 75587165\n" % (b"ab" * 32)
# joblib pickles a wrapper, then writes the array's bytes into the middle of the stream.
JOBLIB = (
    b"\x80\x04\x8c\x13joblib.numpy_pickle\x8c\x11NumpyArrayWrapper\x93)\x81}b"
    + b"\x03\xff\xff\xff"
    + np.arange(4.0).tobytes()
    + b"."
)


def assert_refused(path, *words, codes=("not-a-checkpoint",)):
    before = files_in(Path.cwd())
    for call in (ckptconv.convert, ckptconv.check, ckptconv.inspect):
        with pytest.raises(ckptconv.ReadError) as caught:
            call(path)
        assert caught.value.code in codes, caught.value.message
        for word in words:
            assert word in caught.value.message
    assert files_in(Path.cwd()) == before


def written(data, name="model.pt"):
    Path(name).write_bytes(data)
    return Path(name)


def numpy_file(writer, value):
    buffer = io.BytesIO()
    writer(buffer, value)
    return buffer.getvalue()


BY_CONTENT = {
    "empty": (b"", "empty", "again"),
    "lfs": (LFS, "Git LFS", "75,587,165 bytes", "git lfs pull"),
    "lfs-windows": (b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"), "75,587,165 bytes"),
    "html": (b"<!DOCTYPE html><html><title>Virus scan warning</title>", "web page", "browser"),
    "html-indented": (b"\n\n  <HTML lang='en'>", "web page"),
    "html-fragment": (b'<a href="https://example.com/model.pt">Found</a>.', "web page"),
    "xml-error": (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code>', "web page"),
    "html-gzip": (gzip.compress(b"<html></html>"), "web page"),
    "onnx": (b"\x08\x07\x12\x07pytorch\x1a\x052.1.0:\x00", "ONNX", "onnxruntime"),
    "onnx-anonymous": (b"\x08\x0a:\x10\x0a\x00", "ONNX"),
    "gguf": (b"GGUF\x03\0\0\0" + bytes(16), "GGUF", "llama.cpp"),
    "hdf5": (b"\x89HDF\r\n\x1a\n" + bytes(600), "HDF5", "keras"),
    "npy": (numpy_file(np.save, np.ones(3)), "numpy.load"),
    "npz": (numpy_file(np.savez, np.ones(3)), ".npz", "numpy.load"),
    "npz-compressed": (numpy_file(np.savez_compressed, np.ones(3)), ".npz"),
    "joblib": (JOBLIB, "joblib.load"),
    "joblib-zlib": (zlib.compress(JOBLIB, 3), "joblib.load"),
    "joblib-gzip": (gzip.compress(JOBLIB), "joblib.load"),
    "joblib-lzma": (lzma.compress(JOBLIB, lzma.FORMAT_ALONE), "joblib.load"),
    "joblib-late": (pickle.dumps(bytes(2**21 - 15), 3)[:-1] + JOBLIB[2:], "joblib.load"),
    "bzip2": (bz2.compress(b"x"), "Unpack"),
    "xz": (lzma.compress(b"x"), "Unpack"),
    "lz4": (b"\x04\x22\x4d\x18" + bytes(9), "Unpack"),
    "json": (b'{"error": "Invalid username or password."}', "text"),
    "yaml": (b"classes: 80\ndepth: 0.33\n", "text"),
    "not-found": (b"Not Found", "text"),
    "entry-not-found": (b"Entry not found", "text"),
    "starts-like-a-pickle": (b"N. B. the weights have moved\n", "text"),
    "python": (b"import torch\n\nclass Net: ...\n", "text"),
    "zeros": (bytes(5000), "zeros", "again"),
    "image": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "no format"),
}


@pytest.mark.parametrize("kind", BY_CONTENT)
def test_named_by_content(kind):
    data, *words = BY_CONTENT[kind]
    assert_refused(written(data), *words)


BY_MEMBERS = {
    "keras": (["metadata.json", "config.json", "model.weights.h5"], "Keras"),
    "pt2-of-torch-2.5": (["serialized_exported_program.json", "version"], ".pt2"),
    "model.json": (["m/version", "m/code/m.py", "m/tensors/0", "m/model.json"], "model.json"),
    "no-checkpoint": (["README.md", "train.py"], "no checkpoint"),
    "nothing": ([], "no checkpoint"),
    "two-unzipped": (["a/data.pkl", "a/version", "b/data.pkl", "b/version"], "several"),
}


@pytest.mark.parametrize("kind", BY_MEMBERS)
def test_zip_named_by_members(kind):
    names, word = BY_MEMBERS[kind]
    assert_refused(write_zip("model.pt", dict.fromkeys(names, pickle.dumps(1)), root=""), word)


def test_exported_program():
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), "model.pt2")
    assert_refused(Path("model.pt2").rename("model.pt"), ".pt2", "export it again")


@pytest.mark.parametrize("resource", ["model.pkl", "data.pkl"])
def test_torch_package(resource):
    with torch.package.PackageExporter("model.pt") as exporter:
        exporter.save_pickle("model", resource, {"weight": torch.ones(2)})
    assert_refused("model.pt", "torch.package", "PackageImporter")


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch cannot write one")
def test_a_part_of_a_distributed_checkpoint():
    from torch.distributed import checkpoint

    checkpoint.save({"a": torch.ones(2), "b": torch.ones(3)}, checkpoint_id="step", no_dist=True)
    for path in ("step/.metadata", "step/__0_0.distcp"):
        assert_refused(path, "distributed checkpoint", "name its folder")
    parts = {name: Path("step", name).read_bytes() for name in files_in("step")}
    assert_refused(write_zip("step.zip", parts, root="step/"), "distributed checkpoint")
    Path("step/.metadata").unlink()
    result = run("convert", "step")
    assert (result.returncode, "hidden .metadata" in result.stderr) == (2, True)


def test_folder_of_something_else():
    Path("notes").mkdir()
    assert_refused("notes", "folder")


def whole_file(kind):
    weights = {"weight": torch.randn(300, dtype=torch.float64), "bias": torch.randn(40)}
    path = Path("whole")
    if kind == "safetensors":
        save_file(weights, path)
    elif kind == "pickle":
        plain_pickle(weights, path)
    else:
        save(weights, path, legacy=kind == "legacy")
    data = path.read_bytes()
    if kind == "gzip":
        return gzip.compress(data)
    if kind == "zip-in-zip":
        return write_zip(path, {"model.pt": data}, root="").read_bytes()
    if kind == "tar":
        with tarfile.open("whole.tar", "w") as archive:
            archive.add(path, "model.pt")
        return Path("whole.tar").read_bytes()[: 1536 + len(data)]
    return data


@pytest.mark.parametrize(
    "kind", ["zip", "legacy", "safetensors", "pickle", "gzip", "zip-in-zip", "tar"]
)
def test_truncated_download(kind):
    data = whole_file(kind)
    first = 262 if kind == "tar" else 8  # no fewer bytes tell what it was
    for size in (*range(first, len(data), 97), len(data) - 1):
        assert_refused(written(data[:size]), "cut short", "again", codes=["truncated"])


@pytest.mark.parametrize("command", ["convert", "check", "inspect"])
def test_command_exits_2_with_one_message(command, tmp_path):
    result = run(command, written(LFS))
    assert (result.returncode, result.stdout) == (2, "")
    assert "Git LFS" in result.stderr
    assert "Traceback" not in result.stderr
    result = run(command, "model.pt", "--json")
    assert result.returncode == 2
    assert json.loads(result.stdout)["error"]["code"] == "not-a-checkpoint"
    assert files_in(tmp_path) == ["model.pt"]
