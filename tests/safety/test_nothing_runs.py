"""A file's pickle is never run, its names reach no other folder, and its text stays text.

Every payload here does no more than create a file named `tripped` in the test's own folder.
"""

import gzip
import io
import json
import os
import pickle
import pty
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import (
    ROOT,
    Reduces,
    files_in,
    jit,
    load,
    members,
    pickle_zip,
    plain_pickle,
    run,
    save,
    write_zip,
)

import ckptconv

TOUCH = "open('tripped', 'w').close()"
LOCAL = b"ctripwire\nThing\n"
CALLS = {
    "system": pickle.dumps(Reduces(os.system, ("touch tripped",)), 2),
    "eval": pickle.dumps(Reduces(eval, (TOUCH,)), 2),
    "open": pickle.dumps(Reduces(open, ("tripped", "w")), 4),
    "import": b"\x80\x02" + LOCAL + b".",
    "inst": b"(itripwire\nThing\n.",
    "obj": b"\x80\x02(" + LOCAL + b"o.",
    "newobj": b"\x80\x02" + LOCAL + b")\x81}b.",
    "newobj_ex": b"\x80\x04\x8c\x08tripwire\x8c\x05Thing\x93)}\x92.",
    "dotted": b"\x80\x04\x8c\x05torch\x8c\x09os.system\x93\x8c\x0dtouch tripped\x85R.",
    "discarded": b"\x80\x02" + LOCAL + b")R0N.",
}
TENSOR = torch.ones(3, dtype=torch.float64)
IMPORTS = Reduces(__import__, ("tripwire",))
ARMED = {
    "state_dict": {"w": TENSOR},
    "a": Reduces(os.system, ("touch tripped",)),
    "b": Reduces(eval, (TOUCH,)),
    "c": IMPORTS,
}


@pytest.fixture(autouse=True)
def _tripwire():
    Path("tripwire.py").write_text(f"{TOUCH}\nclass Thing: pass\n")


def audited(commands):
    """The results of the commands, having checked that none did what the file asked."""
    script = ROOT / "tests/processes/audited.py"
    done = subprocess.run([sys.executable, script, json.dumps(commands)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    results = json.loads(done.stdout)
    for command, result in zip(commands, results, strict=True):
        for event, *arguments in result["events"]:
            assert not re.search(r"\btripped", str(arguments)), (command, event)
            assert "tripwire" not in str(arguments), (command, event)
            assert not event.startswith(("socket", "subprocess", "urllib", "pickle")), command
            assert event not in ("os.system", "os.exec", "os.fork", "os.posix_spawn"), command
    assert not os.path.exists("tripped")
    return results


def every_command(path):
    convert = ["convert", path, "--best-effort"]
    return [
        ["inspect", path],
        ["check", path],
        ["diff", path, path],
        [*convert, "-o", f"out/{path}.pt", "--verify"],
        [*convert, "--out-dir", "same", "--verify"],
        [*convert, "-o", f"out/{path}.flat.pt", "--state-dict", "--verify"],
        [*convert, "-o", f"out/{path}.safetensors", "--dtype", "float16", "--verify"],
    ]


def tar(path, named):
    with tarfile.open(path, "w") as archive:
        for name, data in named.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def saved(value, **options):
    return save(value, "scratch", **options).read_bytes()


def sharded(folder, weight_map, **shards):
    Path(folder).mkdir()
    for name, value in shards.items():
        save(value, Path(folder, name))
    index = json.dumps({"weight_map": weight_map})
    Path(folder, "pytorch_model.bin.index.json").write_text(index)


def script_members():
    jit.save(jit.trace(torch.nn.Linear(3, 1).double(), TENSOR), "scratch")
    return members("scratch")


def pickles(*values):
    return b"".join(pickle.dumps(value, 2) for value in values)


def in_a_storage(stream):
    """torch unpickles these bytes in turn, with no restriction."""
    return {"w": TENSOR, "s": Reduces(torch.storage._load_from_bytes, (stream,))}


def containers():
    """Makes the sources. Returns those that convert, and those that may be refused."""
    archive, armed = saved(ARMED), pickles([ARMED["a"], ARMED["b"], IMPORTS])
    magic, version, system = 0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}
    Path("zip").write_bytes(archive)
    Path("gzip").write_bytes(gzip.compress(archive))
    save(ARMED, "legacy", legacy=True)
    for protocol in (0, 2, 5):
        plain_pickle(ARMED, f"pickle{protocol}", protocol)
    write_zip("deflated", members("zip"), compression=zipfile.ZIP_DEFLATED)
    write_zip("zipped", {"a.pt": archive})
    tar("tarred", {"a.pt": archive})
    with zipfile.ZipFile("zip") as opened:
        opened.extractall("unpacked")
    next(Path("unpacked").iterdir()).rename("unzipped")
    save({"w": TENSOR, "inner": archive}, "embedded")
    save({"w": TENSOR, "inner": armed}, "bytes")
    whole = ["zip", "gzip", "legacy", "pickle0", "pickle2", "pickle5", "deflated", "zipped"]
    whole += ["tarred", "unzipped", "embedded", "bytes"]

    sharded("shards", {"a": "one"}, one={"w": TENSOR, "a": ARMED["a"], "c": IMPORTS})
    old = {"storages": pickles(0, []), "tensors": pickles(0), "pickle": armed, "sys_info": armed}
    tar("old-tar", old)
    tar("old-tar-storages", old | {"storages": armed})
    tar("old-tar-tensors", old | {"tensors": armed})
    headers = [magic, version, system, {}, []]
    for at in range(5):
        Path(f"header{at}").write_bytes(
            pickles(*headers[:at]) + armed + pickles(*headers[at + 1 :])
        )
    script = script_members()
    for name in ("data", "constants", "traced_inputs"):
        write_zip(f"script-{name}", script | {f"{name}.pkl": armed})
    write_zip("script-code", script | {"code/__torch__/x.py": f"import tripwire\n{TOUCH}\n"})
    plain_pickle(in_a_storage(saved(ARMED, legacy=True)), "storage-legacy")
    plain_pickle(in_a_storage(archive), "storage-zip")
    save(in_a_storage(armed), "storage-pickle")
    pickle_zip("identifier", armed[:-1] + b"Q.")
    patterns = ("shards", "old-tar*", "header*", "script-*", "storage-*", "identifier")
    return whole, sorted(str(path) for pattern in patterns for path in Path().glob(pattern))


@pytest.mark.parametrize("name", CALLS)
def test_each_payload_works_when_python_loads_it(name):
    code = "import pickle, sys; pickle.loads(sys.stdin.buffer.read())"
    subprocess.run([sys.executable, "-c", code], input=CALLS[name], check=True)
    assert os.path.exists("tripped")


def test_no_container_runs_anything_under_any_command():
    whole, others = containers()
    commands = [command for path in whole + others for command in every_command(path)]
    for command, result in zip(commands, audited(commands), strict=True):
        expected = (1,) if command[0] == "check" else (0,)
        assert result["code"] in (expected if command[1] in whole else (0, 1, 2)), (command, result)


def test_no_way_of_calling_runs_anything_under_any_command():
    for name, data in CALLS.items():
        pickle_zip(name, data)
    commands = [command for name in CALLS for command in every_command(name)[:5]]
    for command, result in zip(commands, audited(commands), strict=True):
        allowed = (0, 1) if command[0] == "check" else (0,)
        assert result["code"] in allowed, (command, result["printed"])


def test_only_verify_imports_torch():
    save(ARMED, "a.pt")
    commands = [[word for word in c if word != "--verify"] for c in every_command("a.pt")]
    imported = {e[1] for result in audited(commands) for e in result["events"] if e[0] == "import"}
    assert "numpy" in imported
    assert "torch" not in imported


def test_the_output_keeps_the_calls_and_the_report_says_so():
    report = ckptconv.convert(save(ARMED, "a.pt"), best_effort=True)
    assert not report.ready
    assert {"builtins.eval", f"{os.system.__module__}.system"} <= set(report.imports)
    assert not report.weights_only
    flat = ckptconv.convert("a.pt", state_dict=True)
    assert (flat.imports, list(load(flat.output, weights_only=True))) == ([], ["w"])


def test_load_runs_nothing_by_default():
    whole, others = containers()
    for path in whole + others:
        if path not in ("embedded", "bytes", "header1", "header2", "header4"):
            with pytest.raises(ckptconv.CheckpointError):
                ckptconv.load(path, "cpu")
    for path in whole:
        assert list(ckptconv.load(path, "cpu", state_dict=True)) == ["w"]
    assert not os.path.exists("tripped")


def test_member_names_reach_no_file(tmp_path):
    names = ["../tripped", "x/../../../tripped", "..\\tripped", str(tmp_path / "tripped")]
    plain, script, paths = members(save({"w": TENSOR}, "scratch")), script_members(), []
    for number, name in enumerate(names):
        paths += [f"{kind}{number}" for kind in ("zip", "script", "root", "tar", "key")]
        write_zip(paths[-5], plain | {name: b"x"})
        write_zip(paths[-4], script | {name: b"x"})
        write_zip(paths[-3], plain, root=f"{name}/")
        tar(paths[-2], {name: saved({"w": TENSOR})})
        key = b"X" + len(name.encode()).to_bytes(4, "little") + name.encode()
        write_zip(paths[-1], plain | {"data.pkl": plain["data.pkl"].replace(b"X\1\0\0\0000", key)})
    results = audited([["convert", path, "--out-dir", "out"] for path in paths])
    assert {result["code"] for result in results} == {0, 2}
    for path in Path("out").glob("*.pt"):  # nor does unzipping an output
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                assert name[0] != "/"
                assert ".." not in name.replace("\\", "/").split("/")


def test_shard_names_reach_no_other_folder(tmp_path):
    save({"w": TENSOR}, "tripwire.bin")
    names = ["../tripwire.bin", str(tmp_path / "tripwire.bin"), "..\\tripwire.bin", "..", "a\0"]
    for number, name in enumerate(names):
        sharded(f"model{number}", {"w": name})
    for result in audited([["convert", f"model{number}"] for number in range(len(names))]):
        assert (result["code"], "outside its own folder" in result["printed"]) == (2, True)


def test_a_link_in_a_model_copies_no_private_file_into_the_output():
    sharded("model", {"w": "one"}, one={"w": TENSOR})
    for folder in ("private", "blobs"):
        os.mkdir(folder)
        Path(folder, "diary").write_text("secret")
        os.symlink(f"../{folder}/diary", f"model/{folder}.txt")
    os.symlink("../private", "model/folder")
    ckptconv.convert("model", "out")
    assert [name for name in files_in("out") if "pytorch_model" not in name] == []


NASTY = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e[red]x[/red]"


def on_a_terminal(*arguments):
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "ckptconv", *arguments]
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=environment):
        os.close(writer)
        printed = b""
        try:
            while chunk := os.read(reader, 1 << 16):
                printed += chunk
        except OSError:  # how Linux ends a terminal's output
            pass
    os.close(reader)
    return printed.decode()


@pytest.mark.parametrize(
    "arguments",
    [
        ("convert", "keys.pt"),
        ("convert", "keys.pt", "--select", f"missing{NASTY}"),
        ("convert", "keys.pt", "--format", "safetensors"),
        ("convert", "import.pt"),
        ("convert", "member.pt"),
        ("convert", "named"),
        ("convert", f"named/{NASTY.replace('/', '')}.pt"),
        ("check", "keys.pt"),
        ("check", "device.pt"),
        ("inspect", "keys.pt"),
        ("inspect", "import.pt"),
        ("inspect", "metadata.safetensors"),
        ("diff", "keys.pt", "device.pt"),
    ],
    ids=lambda arguments: ascii(" ".join(arguments)),
)
def test_text_from_a_file_stays_text(arguments):
    save({NASTY: TENSOR, "text": NASTY}, "keys.pt")
    save({"w": TENSOR}, "device.pt", device=NASTY)
    save_file({NASTY: TENSOR}, "metadata.safetensors", {NASTY: NASTY})
    pickle_zip("import.pt", b"\x80\x02c" + NASTY.encode() + b"\nName\n)R.")
    write_zip("member.pt", {f"{NASTY.replace('/', '')}{n}.pt": b"" for n in range(2)})
    os.mkdir("named")
    save({"w": TENSOR}, f"named/{NASTY.replace('/', '')}.pt")

    printed = on_a_terminal(*arguments)
    assert "Traceback" not in printed
    assert "[red]x[" in printed
    for sequence in ("\x1b]", "\x07", "\x1b[2J", "\x9b", "\u202e"):
        assert sequence not in printed
    result = run(*arguments, "--json")
    assert (result.stdout + result.stderr).replace("\n", "").isprintable()
