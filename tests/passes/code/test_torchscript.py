"""TorchScript archives: their tensors, the literals in their code, and torch running the result."""

import io
import json
import re
import runpy
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support import (
    ROOT,
    assert_bits,
    codes,
    jit,
    load,
    members,
    printed_code,
    refused,
    run,
    save,
    write_zip,
)
from torch import Tensor, nn

import ckptconv

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|Lite Interpreter).*deprecated")

KINDS = ["traced", "scripted", "frozen"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("shift", torch.randn(8))
        self.scale = torch.rand(8, dtype=torch.float64)

    def forward(self, x):
        x = self.norm(self.linear(x.double())) * self.scale + self.shift
        x = x + torch.linspace(0, 1, 8, dtype=torch.float64) + x.softmax(1, torch.float64)
        return x * 0.5 + x.select(1, 7).unsqueeze(1) + x.to(torch.complex128).abs()


def compiled(kind, module=None):
    module = (module or Net()).double().eval()
    if kind == "traced":
        return jit.trace(module, torch.randn(3, 8))
    return jit.freeze(jit.script(module)) if kind == "frozen" else jit.script(module)


def scripted(body, parameters="", helpers="", **attributes):
    """Compile a module whose `forward(self, x)` has this body, and save it as in.pt."""
    lines = [f"    {line}" for line in body.split("\n")]
    holder = nn.Module()
    vars(holder).update(attributes)
    module = torch.jit._recursive.create_script_module(holder, lambda _: [], share_types=False)
    module.define("\n".join([f"def forward(self, x{parameters}):", *lines, helpers, ""]))
    module.save("in.pt")
    return module


def with_code(*lines):
    """An archive with lines that no installed torch would print."""
    scripted("return x")
    named = members("in.pt")
    [name] = [name for name in named if name.endswith(".py")]
    extra = "".join(f"    {line}\n" for line in lines).encode()
    named[name] = named[name].replace(b"    return x", extra + b"    return x")
    write_zip("in.pt", named)


def line_at(path, where):
    member, _, number = where.rpartition(":")
    return members(path)[member].decode().split("\n")[int(number) - 1]


def code_of(path):
    return {name: data for name, data in members(path).items() if name.endswith(".py")}


def blockers(source="in.pt", **options):
    with pytest.raises(ckptconv.NotReady) as caught:
        ckptconv.convert(source, "out.pt", **options)
    assert not Path("out.pt").exists()
    found = [f for f in caught.value.report.findings if f.severity == "blocker"]
    assert {f.code for f in found} == {"script-literal"}
    return [f.path for f in found]


@pytest.mark.parametrize("kind", KINDS)
def test_float64_modules_run_in_float32(kind):
    module, x = compiled(kind), torch.randn(3, 8)
    module.save("in.pt")
    before = ckptconv.check("in.pt")
    assert (before.ready, before.convertible, before.source_format) == (False, True, "torchscript")

    assert ckptconv.convert("in.pt", "out.pt", verify=True).verified
    torch.testing.assert_close(jit.load("out.pt")(x), module(x).float())
    assert ckptconv.check("out.pt").ready
    assert not any(b"DoubleStorage" in data for data in members("out.pt").values())


@pytest.mark.parametrize("kind", KINDS)
def test_the_cpu_target_keeps_float64(kind):
    module, x = compiled(kind), torch.randn(3, 8)
    module.save("in.pt")
    assert ckptconv.convert("in.pt", "out.pt", target="cpu").changes == []
    assert_bits(jit.load("out.pt")(x).detach(), jit.load("in.pt")(x).detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtype_option_reaches_the_code(dtype):
    scripted("return x.float() @ self.w + x.double()", w=torch.eye(2))
    ckptconv.convert("in.pt", "out.pt", dtype=dtype, best_effort=True)
    assert_bits(jit.load("out.pt")(torch.ones(2)), torch.full((2,), 2.0, dtype=dtype))


def test_narrowing_a_deliberate_float32_step_blocks():
    module = scripted("h = x.float()\nreturn (h * torch.rsqrt(h.pow(2).mean())).to(x.dtype)")
    [finding] = ckptconv.convert("in.pt", "out.pt", dtype="float16", best_effort=True).findings
    x = torch.full((2,), 300.0).half()
    assert (module(x).tolist(), jit.load("out.pt")(x).tolist()) == ([1, 1], [0, 0])
    assert (finding.code, finding.severity) == ("script-precision", "blocker")
    assert "torch.to(x, 6" in line_at("in.pt", finding.path)


class Masked(nn.Linear):
    def forward(self, x):
        return super().forward(x).masked_fill(x > 0, torch.finfo(x.dtype).min)


def test_a_traced_float64_extreme_is_a_blocker():
    jit.trace(Masked(2, 2).double(), torch.ones(2).double()).save("in.pt")
    report = ckptconv.convert("in.pt", "out.pt", best_effort=True)
    with pytest.raises(RuntimeError, match="without overflow"):
        jit.load("out.pt")(torch.ones(2))
    [finding] = report.findings
    assert (finding.code, finding.severity) == ("script-range", "blocker")
    assert "e+308" in line_at("in.pt", finding.path)
    assert ckptconv.check("in.pt", target="cpu").ready


@pytest.mark.parametrize(
    ("expression", "dtype", "severities"),
    [
        ("x.double().clamp(min=1e-300)", None, ["blocker"]),
        ("x.double() * self.limits[0]", None, ["blocker", "blocker"]),
        ("x.clamp(max=1e300)", None, ["warning"]),
        ("x.double().clamp(1e-30, 3e38), '1e300', x * 0.0, float('inf')", None, []),
        ("x.double().clamp(min=-1e9)", "float16", ["blocker"]),
        ("x.double().clamp(min=-1e9)", "bfloat16", []),
        ("x.double().clamp(1e-12, 65504.0)", "float16", ["blocker"]),
    ],
)
def test_floats_out_of_the_new_range(expression, dtype, severities):
    held = {"limits": [1e300, 1.0, 1e-300]} if "self" in expression else {}
    scripted(f"return {expression}", **held)
    report = ckptconv.convert("in.pt", "out.pt", dtype=dtype, best_effort=True)
    found = [f.severity for f in report.findings if f.code == "script-range"]
    assert sorted(found) == sorted(severities)


@pytest.mark.parametrize(
    "expression",
    [
        "x.double()",
        "x.to(torch.float64, False, True)",
        "x.to(torch.device('cpu'), torch.float64)",
        "x.to(x.device, torch.float64)",
        "x.to(dtype=torch.float64, layout=torch.strided)",
        "x.to(torch.complex128)",
        "torch.softmax(x, 7, torch.float64)",
        "torch.log_softmax(x, -1, dtype=torch.float64)",
        "x.sum(7, dtype=torch.float64)",
        "x.cumsum(7, dtype=torch.float64)",
        "torch.full([7, 10], 7, dtype=torch.float64)",
        "torch.arange(7, 10, dtype=torch.float64)",
        "torch.eye(7, 10, dtype=torch.float64)",
        "torch.tensor(7, dtype=torch.float64)",
        "x.new_ones([7], dtype=torch.float64)",
        "x.double().select(7, 7) + x.double().select(7, 10).to(torch.complex128)",
    ],
)
def test_a_dtype_argument_is_rewritten_and_its_neighbours_stay(expression):
    x = torch.randn([1] * 7 + [11])
    narrow = expression.replace("float64", "float32").replace("complex128", "complex64")
    expected = scripted("return " + narrow.replace("double", "float"))(x)
    scripted(f"return {expression}")
    report = ckptconv.convert("in.pt", "out.pt")
    assert_bits(jit.load("out.pt")(x), expected)
    assert {change.kind for change in report.changes} == {"code"}
    for change in report.changes:
        assert line_at("in.pt", change.path) != line_at("out.pt", change.path)


def test_literals_in_branches_and_loops_are_rewritten():
    scripted(
        "for i in range(2):\n"
        "    if i == 7:\n"
        "        x = x + 7\n"
        "    elif bool(x.double().sum() > 0):\n"
        "        x = x.double() + 1\n"
        "return x"
    )
    assert len(ckptconv.convert("in.pt", "out.pt").changes) == 2
    assert_bits(jit.load("out.pt")(torch.ones(2)), torch.full((2,), 3.0))


@pytest.mark.parametrize(
    "body",
    [
        "return x.select(0, 7) + x[10] + 7",
        "return torch.randint(7, 10, [7]) + torch.arange(7)",
        "return torch.softmax(x, 7), torch.norm(x, 7), x.view(7)",
        "shape = [7, x.size(0)]\nshape.append(10)\nreturn x.view(shape)",
        "return x.view(self.shape) + self.count",
        "return x.to(x.select(0, 7))",
        "return x.to(self.dtypes[0]), x.size(0) == 7",
        "return 'torch.to(x, 7), dtype=7, torch.device(\"cuda\")'",
        "return x if x.dtype in [torch.float32, torch.float64] else x.float()",
        "return x.to('meta'), x.to('cpu'), x.device.type == 'cuda', self.name",
    ],
)
def test_other_numbers_and_strings_are_left_alone(body):
    scripted(body, shape=[7, 10], count=7, dtypes=[6], name="cuda")
    report = ckptconv.convert("in.pt", "out.pt")
    assert (report.changes, codes(report, "blocker")) == ([], [])
    assert code_of("out.pt") == code_of("in.pt")


@pytest.mark.parametrize("target", ["mps", "cpu"])
@pytest.mark.parametrize(
    ("expression", "parameters"),
    [
        ("x.to('cuda:1')", ""),
        ("x.to(torch.device('cuda', 1))", ""),
        ("x.cuda()", ""),
        ("torch.ones(2, device='xpu')", ""),
        ("x.to(self.device)", ""),
        ("x.to(device)", ", n: int = 7, device: torch.device = torch.device('cuda:0')"),
    ],
)
def test_devices_become_the_target(expression, parameters, target):
    scripted(
        f"return {expression}",
        parameters,
        device=torch.device("cpu" if "self" not in expression else "cuda:1"),
    )
    assert not ckptconv.check("in.pt", target=target).ready
    report = ckptconv.convert("in.pt", "out.pt", target=target)
    assert_bits(ckptconv.load("out.pt", "cpu", weights_only=False)(torch.ones(2)), torch.ones(2))
    module = jit.load("out.pt")
    assert target in (f"{module.code}{module.forward.schema}{module.device}")
    [change] = report.changes
    if change.kind == "code":
        assert re.search("cuda|xpu", line_at("in.pt", change.path))
    assert codes(report) == [] and ckptconv.check("out.pt", target=target).ready


def test_storages_saved_on_a_gpu_load_without_one():
    module, x = compiled("traced"), torch.randn(3, 8)
    module.save("in.pt")
    named = members("in.pt")
    for name in "data.pkl", "constants.pkl":
        assert b"X\3\0\0\0cpu" in named[name]
        named[name] = named[name].replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:7")
    named = {
        name: data.replace(b'device("cpu")', b'device("cuda:7")') for name, data in named.items()
    }
    write_zip("in.pt", named, compression=zipfile.ZIP_DEFLATED)
    ckptconv.convert("in.pt", "out.pt")
    assert {weight.device.type for weight in jit.load("out.pt").parameters()} == {"cpu"}
    on_the_cpu = ckptconv.load("out.pt", "cpu", weights_only=False)
    torch.testing.assert_close(on_the_cpu(x), module(x).float())


@pytest.mark.parametrize(
    ("body", "parameters"),
    [
        ("d = torch.float64 if x.dim() > 1 else torch.float32\nreturn x.to(d)", ""),
        ("return x.to(d)", ", n: int = 1, d: int = 7"),
        ("return self.helper(x, torch.float64)", ""),
        ("return x.to(self.choose(x))", ""),
        ("return torch.nn.functional.softmax(x, 0, dtype=torch.float64)", ""),
        ("d = [torch.float64, x.dtype]\nreturn x.to(d[x.dim()])", ""),
        ("d = [x.dtype]\nd.append(torch.float64)\nreturn x.to(d.pop())", ""),
        ("d = {'a': x.dtype}\nd['b'] = torch.float64\nreturn x.to(d['b'])", ""),
        ("d = {'a': x.dtype}\nreturn x.to(d.get('b', torch.float64))", ""),
        ("self.dtype = torch.float64\nreturn x.to(self.dtype)", ""),
        ("assert x.dtype == torch.float64\nreturn x", ""),
        ("d = x.dtype\nassert d == torch.float64\nreturn x.to(d)", ""),
        ("assert x.dtype in [torch.float64, torch.int64]\nreturn x", ""),
        ("return x.to(name)", ", name: str = 'cuda:7'"),
        ("return x.to('cuda:7{}'.format(x.dim()))", ""),
    ],
)
def test_an_uncertain_literal_is_a_blocker_with_its_member_and_line(body, parameters):
    helpers = "def helper(self, x, d: int):\n    return x.to(d)\n"
    if "choose" in body:
        helpers += "def choose(self, x):\n    return torch.float64\n"
    scripted(body, parameters, helpers, dtype=6)
    [where] = blockers()
    assert "7" in line_at("in.pt", where)
    assert not ckptconv.check("in.pt").convertible

    assert not ckptconv.convert("in.pt", "out.pt", best_effort=True).ready
    assert code_of("out.pt") == code_of("in.pt")


class Settings(NamedTuple):
    size: int
    dtype: int


class UsesSettings(nn.Module):
    def forward(self, x):
        return self.apply_settings(x, Settings(x.dim(), torch.float64))

    def apply_settings(self, x: Tensor, settings: Settings):
        return x.to(settings.dtype)


def test_a_dtype_in_a_named_tuple_is_a_blocker():
    jit.script(UsesSettings()).save("in.pt")
    [where] = blockers()
    assert "7" in line_at("in.pt", where)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("self.held", torch.float64),
        ("self.held[1]", [6, 7]),
        ("self.held[1]", (1.5, 7)),
        ("self.held['a'][0]", {"a": [10]}),
        ("self.held", "cuda:0"),
        ("self.held[0]", ["cuda"]),
    ],
)
def test_an_attribute_that_reaches_a_dtype_or_device_is_a_blocker(expression, value):
    scripted(f"return x.to({expression}) + self.other", held=value, other=7)
    assert blockers() == ["held"]


@pytest.mark.parametrize(
    "line",
    [
        "y = ops.custom.convert(x, 7)",
        "y = torch.operator_of_the_future(x, dtype=7)",
        "y = torch.view(x, 7)",  # the same bytes as float32 would be other numbers
        "y = torch.to(x, 7, unheard_of=True)",
        "y = torch.to(x, 7) $",
        "y = (x,\r torch.to(x, 7))",
    ],
)
def test_a_call_with_no_known_signature_is_a_blocker(line):
    with_code(line)
    [where] = blockers()
    assert line_at("in.pt", where).strip() == line


def test_edits_count_bytes_not_characters():
    with_code('y = ("größe 7", torch.to(x, 10), "→", torch.to(x, 7))')
    where = ckptconv.convert("in.pt", "out.pt").changes[0].path
    assert (
        line_at("out.pt", where).strip() == 'y = ("größe 7", torch.to(x, 9), "→", torch.to(x, 6))'
    )


def test_extra_files_survive_and_mobile_bytecode_is_left_out_if_asked():
    module = scripted("return x.double()")
    module._save_for_lite_interpreter("in.pt", _extra_files={"labels.txt": "cat 7"})
    assert codes(refused("in.pt", "out.pt")) == ["mobile-bytecode"]
    assert "bytecode.pkl" in ckptconv.convert("in.pt", "out.pt", format="pt").omitted
    extra = {"labels.txt": ""}
    assert jit.load("out.pt", _extra_files=extra)(torch.ones(1)).dtype is torch.float32
    assert extra == {"labels.txt": b"cat 7"}


def test_a_trace_loses_only_the_record_of_its_example_inputs():
    compiled("traced").save("in.pt")
    recorded = [name for name in members("in.pt") if name == "traced_inputs.pkl"]  # from torch 2
    assert ckptconv.convert("in.pt", "out.pt").omitted == recorded
    assert not any(name.startswith("traced_inputs") for name in members("out.pt"))


def test_archives_as_cpp_torch_save_writes_them():
    """`torch::save` of a vector of tensors: a module with no methods, and numbers for names."""
    tensors = {"0": torch.randn(2, 3).double(), "1": torch.arange(4)}
    builder = torch._C.ConcreteModuleTypeBuilder(nn.Module)
    for name in tensors:
        builder.add_attribute(name, torch._C.TensorType.get(), True, False)
    module = torch._C._create_module_with_type(builder.build().jit_type)
    for name, tensor in tensors.items():
        module.setattr(name, tensor)
    module.save("in.pt")
    assert b'__annotations__["0"]' in b"".join(code_of("in.pt").values())

    expected = {"0": tensors["0"].float(), "1": tensors["1"]}
    ckptconv.convert("in.pt", "out.pt", verify=True)
    ckptconv.convert("in.pt", "weights.pt", state_dict=True)
    for actual in jit.load("out.pt").state_dict(), load("weights.pt", weights_only=True):
        torch.testing.assert_close(dict(actual), expected, rtol=0, atol=0)


class Compiled(nn.Module):
    """Holds TorchScript as bytes, as e3nn's modules do when they are pickled."""

    def __init__(self, **modules):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, dtype=torch.float64))
        self.code = OrderedDict((name, m.save_to_buffer()) for name, m in modules.items())


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"legacy": True}])
def test_embedded_archives_are_converted_and_unchanged_ones_keep_their_bytes(options):
    module, x = compiled("scripted"), torch.randn(3, 8)
    plain = jit.script(nn.Linear(7, 10))
    source = Compiled(net=plain, net_double=module, other=plain)
    save(source, "in.pt", **options)
    assert ckptconv.convert("in.pt", "out.pt", verify=True).verified

    code = load("out.pt").code
    assert (code["net"], code["other"]) == (source.code["net"], source.code["other"])
    assert type(code["net_double"]) is bytes
    torch.testing.assert_close(jit.load(io.BytesIO(code["net_double"]))(x), module(x).float())
    assert ckptconv.check("out.pt").ready


def test_an_embedded_archive_is_rewritten_when_only_its_code_changes():
    save(Compiled(f=scripted("return x.double()")), "in.pt")
    ckptconv.convert("in.pt", "out.pt")
    assert jit.load(io.BytesIO(load("out.pt").code["f"]))(torch.ones(1)).dtype is torch.float32


def test_a_blocker_in_an_embedded_archive_names_the_archive():
    save(Compiled(f=scripted("return x.to(d)", ", d: int = 7")), "outer.pt")
    [where] = blockers("outer.pt")
    assert where.startswith("code.f:code/")
    assert "d: int=7" in line_at("in.pt", where.removeprefix("code.f:"))


@pytest.mark.parametrize("kind", ["traced", "scripted"])
@pytest.mark.parametrize("output", ["out.pt", "out.safetensors"])
def test_state_dict_has_the_keys_that_torch_gives(kind, output):
    module = compiled(kind)
    module.save("in.pt")
    ckptconv.convert("in.pt", output, state_dict=True, verify=True)
    expected = {
        k: v.float() if v.is_floating_point() else v for k, v in module.state_dict().items()
    }
    torch.testing.assert_close(ckptconv.load(output, "cpu"), expected, rtol=0, atol=0)


def test_state_dict_passes_over_blockers_in_the_code():
    module = jit.script(nn.Linear(2, 2).double())
    module.define("def cast(self, x, d: int = 7):\n    return x.to(d)\n")
    module.save("in.pt")
    assert len(blockers()) == 1
    assert ckptconv.convert("in.pt", "out.pt", state_dict=True).ready
    assert list(load("out.pt", weights_only=True)) == ["weight", "bias"]


@pytest.mark.parametrize("flag", ["--select", "--drop"])
def test_cutting_parts_out_needs_state_dict(flag):
    compiled("scripted").save("in.pt")
    result = run("convert", "in.pt", flag, "linear")
    assert (result.returncode, "--state-dict" in result.stderr) == (2, True)


def test_the_signature_table_is_that_of_the_pinned_torch():
    pinned = re.search(r"^torch==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    if torch.__version__.partition("+")[0] != pinned:
        pytest.skip(f"the table is made from torch {pinned}")
    script = runpy.run_path(str(ROOT / "scripts/make_signatures.py"))
    assert json.loads(script["TABLE"].read_text()) == script["signatures"]()


def test_a_mobile_file_that_needs_nothing_is_copied():
    scripted("return x * self.w", w=torch.ones(2))._save_for_lite_interpreter("in.ptl")
    report = ckptconv.convert("in.ptl", verify=True)
    assert report.ready and Path(report.output).read_bytes() == Path("in.ptl").read_bytes()


def test_new_tensors_follow_the_dtype_without_a_blocker():
    scripted("return x + torch.zeros([2], dtype=torch.float32)")
    ckptconv.convert("in.pt", "out.pt", dtype="float16")
    assert jit.load("out.pt")(torch.ones(2).half()).dtype is torch.float16


@pytest.mark.parametrize(
    ("line", "imports"),
    [
        ("y = ops.torchvision.nms(x, x, 0.5)", ["torchvision"]),
        ("y = ops.image.decode_png(x, 0)", ["torchvision"]),
        ('y = torch.add(self.ops.a.b(x), ops.prim.dtype("ops.a.b("))', []),
    ],
)
def test_another_packages_operators_are_imported(line, imports):
    with_code(line)
    first = printed_code("in.pt").splitlines()[0]
    assert first.split(", ")[1:] == imports
    assert set(imports) <= set(ckptconv.check("in.pt").imports)


@pytest.mark.parametrize("operator", ["torch.cudnn_convolution_relu", "torch._cudnn_rnn"])
def test_operators_of_cudnn_block(operator):
    with_code(f"y = {operator}(x, x)")
    assert codes(refused("in.pt")) == ["script-operator"]


def test_a_trace_that_moves_both_lengths_and_data_to_the_cpu_blocks():
    def packed(x, lengths):
        return nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False).data

    jit.save(jit.trace(packed, (torch.rand(3, 2, 1), torch.tensor([2, 3]))), "in.pt")
    assert set(codes(refused("in.pt"), "blocker")) == {"fixed-device"}
