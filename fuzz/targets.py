"""What is fuzzed. An input's first byte picks the command, and the rest becomes a source."""

import contextlib
import io
import json
import math
import pickle
import zipfile

import ckptconv

COMMANDS = [
    ("convert", {}),
    ("convert", {"best_effort": True, "on_overflow": "clamp"}),
    ("convert", {"best_effort": True, "format": "safetensors"}),
    ("convert", {"best_effort": True, "state_dict": True, "strip_prefix": True}),
    ("convert", {"best_effort": True, "dtype": "float16", "keep": "*bias"}),
    ("convert", {"best_effort": True, "dtype": "bfloat16", "target": "cpu", "format": "pt"}),
    ("convert", {"best_effort": True, "select": "model"}),
    ("convert", {"best_effort": True, "drop": "*weight"}),
    ("convert", {"best_effort": True, "strip_prefix": True, "register_buffers": True}),
    ("convert", {"best_effort": True, "max_shard_size": 64}),
    ("check", {}),
    ("inspect", {"depth": 6}),
    ("diff", {}),
    ("convert", {"dequantize": True}),
    ("convert", {"best_effort": True, "dequantize": True, "format": "pt", "dtype": "float16"}),
]
# Every storage in a seed has this size, so that a pickle may name any of them with any dtype.
STORAGE_BYTES = 48
STORAGES = {f"data/{key}": bytes(range(key, key + STORAGE_BYTES)) for key in range(8)}
SCRIPT_PICKLE = (  # a module with a dtype attribute
    b"\x80\x02c__torch__\nNet\n)\x81}(X\x08\0\0\0training\x88X\x04\0\0\0kindK\x07ub."
)
PIECE_PICKLE = (  # a float64 tensor of 2 by 3
    b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n((X\x07\0\0\0storagectorch\nDoubleStorage\n"
    b"X\x01\0\0\x000X\x03\0\0\0cpuK\x06tQK\0K\x02K\x03\x86K\x03K\x01\x86\x89}tR."
)
ARCHIVE_NAMES = {b"PK": "source.zip", b"\x1f\x8b": "source.tar.gz"}  # by their first bytes
ELEMENT_BYTES = {"F32": 4, "I32": 4, "I64": 8, "F16": 2, "BF16": 2}  # any other has one


def archive(members, root="archive/", compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, data in members.items():
            file.writestr(zipfile.ZipInfo(root + name), data, compression)
    return buffer.getvalue()


def safetensors(name):
    header = json.dumps({name: {"dtype": "F64", "shape": [2], "data_offsets": [0, 16]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(16)


def container_source(data, folder):
    path = folder / "source.bin"
    path.write_bytes(data)
    return path


def pickle_source(data, folder):
    return container_source(archive({"data.pkl": data, "version": b"3\n", **STORAGES}), folder)


def script_source(data, folder):
    """TorchScript code, or if it starts like JSON, a shard index with a config after a NUL."""
    if not data.startswith(b"{"):
        members = {"data.pkl": SCRIPT_PICKLE, "constants.pkl": pickle.dumps((), 2)}
        members |= {"version": b"3\n", "code/__torch__.py": data}
        return container_source(archive(members), folder)
    index, _, config = data.partition(b"\0")
    files = {f"{name}.safetensors": safetensors(name) for name in "ab"}
    files |= {"model.safetensors.index.json": index, "config.json": config}
    return write_folder(folder / "model", files)


def pieces():
    """The files of a distributed checkpoint: two halves of a tensor, and a number."""
    half = archive({"data.pkl": PIECE_PICKLE, "version": b"3\n", "data/0": STORAGES["data/0"]})
    number = archive({"data.pkl": pickle.dumps(12, 2), "version": b"3\n"})
    return {"__0_0.distcp": half, "__1_0.distcp": half, "__1_1.distcp": number}


def write_folder(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def distributed_source(data, folder):
    return write_folder(folder / "step", {".metadata": data, **pieces()})


def nested_source(data, folder):
    """A checkpoint that holds the input as bytes."""
    return pickle_source(pickle.dumps({"model": data}, 3), folder)


def archive_source(data, folder):
    path = folder / ARCHIVE_NAMES.get(data[:2], "source.tar")
    path.write_bytes(data)
    return path


def described(layers):
    """A safetensors file from names and `[dtype, *shape]`. An object is stored as its text."""
    header = {"__metadata__": {k: json.dumps(v) for k, v in layers.pop("metadata", {}).items()}}
    data = b""
    for name, value in layers.items():
        text = json.dumps(value).encode() if isinstance(value, dict) else b""
        dtype, *shape = ["U8", len(text)] if text else value
        size = math.prod(map(int, shape)) * ELEMENT_BYTES.get(dtype, 1)
        if not 0 <= size <= 4096:
            raise ValueError(size)
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [len(data), len(data) + size],
        }
        data += text or (32).to_bytes(ELEMENT_BYTES.get(dtype, 1), "little") * math.prod(shape)
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data


def quantized_source(data, folder):
    """A config, and after a NUL what `described` takes."""
    config, _, layers = data.partition(b"\0")
    try:
        weights = described(json.loads(layers))
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        weights = safetensors("weight")
    return write_folder(folder / "quantized", {"config.json": config, "model.safetensors": weights})


SOURCES = {
    "pickle": pickle_source,
    "container": container_source,
    "script": script_source,
    "distributed": distributed_source,
    "quantized": quantized_source,
    "nested": nested_source,
    "archive": archive_source,
}


def run_command(number, source, folder):
    """Any exception from here is a fault."""
    name, options = COMMANDS[number % len(COMMANDS)]
    with contextlib.suppress(ckptconv.CheckpointError):
        if name == "convert":
            return ckptconv.convert(source, out_dir=folder / "out", dry_run=True, **options)
        if name == "diff":
            return ckptconv.diff(source, source)
        return getattr(ckptconv, name)(source, **options)
    return None


def run(target, data, folder):
    if data:
        run_command(data[0], SOURCES[target](data[1:], folder), folder)
