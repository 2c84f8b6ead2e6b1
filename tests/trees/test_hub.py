"""hf:// sources, against a small stand-in for the Hub on this machine."""

import contextlib
import gzip
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from support import assert_bits, files_in, run, save, weights_in, write_model

COMMIT = "c0ffee" + "0" * 34
WEIGHTS = {f"layer{n}.weight": torch.full([20_000], n / 3, dtype=torch.float64) for n in range(60)}
REFUSALS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound")}


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.server.drops(self.path) else body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        _, _, name, *rest = path.removeprefix("/api/models").split("/")
        if name in REFUSALS:
            self.answer(REFUSALS[name][0], X_Error_Code=REFUSALS[name][1])
        elif rest[1] not in ("main", COMMIT):
            self.answer(404, X_Error_Code="RevisionNotFound")
        elif rest[0] == "revision":
            self.answer(200, json.dumps({"id": f"me/{name}", "sha": COMMIT}).encode())
        elif rest[0] == "tree":
            self.server.may_list.wait()
            sizes = {n: os.path.getsize(f"served/{n}") for n in files_in("served")}
            rows = [
                {"type": "file", "path": n, "size": size, "oid": "0"} for n, size in sizes.items()
            ]
            self.answer(200, json.dumps(rows).encode())
        else:
            assert rest[1] == COMMIT
            self.file("/".join(rest[2:]))

    def do_HEAD(self):
        self.do_GET()

    def file(self, name):
        data = Path("served", name).read_bytes()
        headers = {"X_Repo_Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if span := self.server.has_ranges and self.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            data = data[int(first) : int(last) + 1 if last else None]
        if self.command == "GET":
            self.server.sent.append((name, len(data)))
        self.answer(206 if span else 200, data, **headers)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {"config.json": {"dtype": "float64"}, "pytorch_model.bin": WEIGHTS, "vocab.txt": b"a"}
    write_model(
        "served", files | {"pytorch_model.fp16.bin": {"w": torch.ones(1)}, "tf_model.h5": b"x"}
    )
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.sent, server.drops, server.has_ranges = [], lambda _: False, True
    server.may_list = threading.Event()
    server.may_list.set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield server
    server.may_list.set()
    server.shutdown()
    server.server_close()


def result_of(*arguments, **variables):
    return json.loads(run(*arguments, "--json", env=os.environ | variables).stdout)


def test_convert_fetches_what_it_needs_and_then_works_offline(hub):
    arguments = "convert", "hf://me/net", "--variant", "default"
    report = result_of(*arguments)
    assert (report["source"], report["output"]) == ("hf://me/net", "net.mps")
    assert files_in("net.mps") == sorted(name for name, _ in hub.sent)
    assert report["omitted"] == ["tf_model.h5", "pytorch_model.fp16.bin"]
    assert_bits(
        weights_in("net.mps/pytorch_model.bin")["layer1.weight"], WEIGHTS["layer1.weight"].float()
    )
    hub.sent.clear()
    assert result_of(*arguments, "--update")["up_to_date"] and hub.sent == []
    assert result_of("diff", "hf://me/net/pytorch_model.bin", "net.mps", "--rtol", "1e-7")["equal"]
    offline = result_of("convert", "hf://me/net", "-o", "again", HF_HUB_OFFLINE="1")
    assert files_in("again") == files_in("net.mps") and offline["findings"][0]["code"] == "offline"


def test_a_file_in_the_cache_is_cloned(hub):
    write_model("served", {"pytorch_model.bin": {"w": torch.ones(50_000)}})
    code = (
        "import ckptconv, support; from ckptconv._operations import steps\n"
        "steps.clone = support.pretend_clone\n"
        "print(ckptconv.convert('hf://me/net', variant='default')._shared_size)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"200000\n"
    assert weights_in("net.mps/pytorch_model.bin")["w"].all()


def test_check_reads_a_bin_in_a_few_requests(hub):
    report = result_of("check", f"hf://me/net@{COMMIT}/pytorch_model.bin")
    assert (report["ready"], report["tensors"]) == (False, 60)
    assert len(hub.sent) <= 8 and sum(size for _, size in hub.sent) < 1_000_000
    assert len(result_of("inspect", "hf://me/net")["tensors"]) == 61
    assert not Path("cache").exists()


@pytest.mark.parametrize("name", ["old.pt", "packed.pt.gz"])
def test_a_file_without_a_directory_is_downloaded_with_a_message(hub, name):
    data = save(WEIGHTS, "in.pt", legacy=name == "old.pt").read_bytes()
    Path("served", name).write_bytes(data if name == "old.pt" else gzip.compress(data, 1))
    result = run("check", f"hf://me/net/{name}")
    assert result.returncode == 1 and f"Downloading the whole of {name}" in result.stderr


@pytest.mark.parametrize(
    ("address", "code", "words"),
    [
        ("me/absent", "not-found", "no repository"),
        ("me/gated", "no-access", "accept its terms"),
        ("me/net@v9", "not-found", "no such revision"),
        ("me/net/none.pt", "not-found", "no none.pt"),
        ("gpt2", "bad-option", "hf://owner/name"),
        ("me/net/../x", "bad-option", "hf://owner/name"),
    ],
)
def test_each_failure_is_explained(hub, address, code, words):
    error = result_of("convert", f"hf://{address}")["error"]
    assert error["code"] == code and words in error["message"]
    assert not list(Path().glob("*.mps*"))


def test_no_connection_leaves_no_output(hub):
    assert (
        "HF_HUB_OFFLINE"
        in result_of("convert", "hf://me/net", HF_HUB_OFFLINE="1")["error"]["message"]
    )
    hub.drops = lambda path: path.endswith(".bin")
    for command in ("check", "convert"):
        assert result_of(command, "hf://me/net")["error"]["code"] == "network"
    assert not list(Path().glob("*.mps*"))


def test_the_functions_are_silent_and_import_the_library_only_for_the_hub(hub):
    program = """import sys, ckptconv
ckptconv.convert("served", "out")
assert "huggingface_hub" not in sys.modules
print(len(ckptconv.load("hf://me/net", "cpu")))"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("60\n", "")


def test_a_listing_that_stalls_ends(hub):
    hub.may_list.clear()
    program = """import ckptconv._trees.hub_client as client, ckptconv._cli as cli
client._SECONDS = 1
cli.main()"""
    command = [sys.executable, "-c", program, "check", "hf://me/net", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert json.loads(result.stdout)["error"]["code"] == "network"


def test_a_mirror_without_ranges_is_read_through_the_cache(hub):
    hub.has_ranges = False
    result = run("check", "hf://me/net/pytorch_model.bin")
    assert result.returncode == 1 and "does not send a range" in result.stderr
    assert list(Path("cache").rglob("pytorch_model.bin"))


def test_an_offline_snapshot_without_its_config_blocks(hub):
    result_of("convert", "hf://me/net/pytorch_model.bin")
    report = result_of("convert", "hf://me/net", HF_HUB_OFFLINE="1")
    assert (report["written"], report["findings"][0]["path"]) == (False, "config.json")
