"""What is fuzzed. An input's first byte picks the command, and the rest becomes a source."""

import contextlib
import io
import json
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
]
# Every storage in a seed has this size, so that a pickle may name any of them with any dtype.
STORAGE_BYTES = 48
STORAGES = {f"data/{key}": bytes(range(key, key + STORAGE_BYTES)) for key in range(8)}
SCRIPT_PICKLE = (  # a module with a dtype attribute
    b"\x80\x02c__torch__\nNet\n)\x81}(X\x08\0\0\0training\x88X\x04\0\0\0kindK\x07ub."
)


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
    model = folder / "model"
    if not model.exists():
        model.mkdir()
        for name in "ab":
            (model / f"{name}.safetensors").write_bytes(safetensors(name))
    index, _, config = data.partition(b"\0")
    (model / "model.safetensors.index.json").write_bytes(index)
    (model / "config.json").write_bytes(config)
    return model


SOURCES = {"pickle": pickle_source, "container": container_source, "script": script_source}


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
