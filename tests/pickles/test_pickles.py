"""Awkward but ordinary pickles load from the output just as they do from the source."""

import collections
import copyreg
import datetime
import decimal
import enum
import functools
import io
import os
import pickle
import random
import struct
from dataclasses import dataclass

import dill
import numpy as np
import pytest
import torch
from support import Reduces, assert_bits, assert_converted, codes, load, pickle_zip, run, save

import ckptconv

Point = collections.namedtuple("Point", "x y")


def weight():
    return torch.randn(3, dtype=torch.float64)


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    class Nested:
        class Deeper:
            pass


class Slotted:
    __slots__ = ("a", "b")

    def __init__(self):
        self.a, self.b = weight(), 2


class Colour(enum.Enum):
    RED = 1


@dataclass(frozen=True)
class Frozen:
    name: str


def set_doubled(target, state):
    target.value, target.set_by = state, "the state setter"


class SixItems:
    def __reduce__(self):
        return SixItems, (), weight(), None, None, set_doubled


class Keywords:
    def __new__(cls, first, *, second):
        self = super().__new__(cls)
        self.given = first, second
        return self

    def __getnewargs_ex__(self):
        return self.given[:1], {"second": self.given[1]}


class Constructed:
    """Built from a list that contains it, and notes how much of that list it saw."""

    def __init__(self, items):
        self.items, self.seen = items, len(items)

    def __reduce__(self):
        return Constructed, (self.items,)


class ByClassmethod(Constructed):
    @classmethod
    def make(cls, items):
        return cls(items)

    def __reduce__(self):
        return self.make, (self.items,)


class OwnState:
    def __getstate__(self):
        return [weight(), "state"]

    def __setstate__(self, state):
        self.state = state


class Listish(list):
    pass


class Dictish(dict):
    pass


class Subtensor(torch.Tensor):
    pass


def owned_set(kind=set, from_set=False):
    owner = Thing(weight=weight())
    owner.members = kind([owner])
    return owner.members if from_set else owner


def constructor_cycle(cls=Constructed):
    made = cls([weight()])
    made.items.append(made)
    return made


def tuple_cycle(length):
    result = ([weight()], *range(length - 1))
    result[0].append(result)
    return result


def chain():
    return functools.reduce(lambda rest, _: Thing(rest=rest), range(200), weight())


def with_attributes(container):
    container.extra = weight()
    return container


def tensor_that_knows_its_owner():
    parameter = torch.nn.Parameter(weight())
    parameter.owner = Thing(parameter=parameter)
    return parameter


def subclass_cycle():
    tensor = weight().as_subclass(Subtensor)
    tensor.peers = [tensor]
    return tensor


CASES = {
    "six-item reduce": lambda: [SixItems(), SixItems()],
    "set holding its owner": owned_set,
    "the same, entered at the set": lambda: owned_set(from_set=True),
    "frozenset holding its owner": lambda: owned_set(frozenset, from_set=True),
    "cycle through arguments": constructor_cycle,
    "cycle through a classmethod": lambda: constructor_cycle(ByClassmethod),
    "short tuple cycle": lambda: tuple_cycle(2),
    "long tuple cycle": lambda: tuple_cycle(5),
    "nested classes": lambda: [Thing.Nested(), Thing.Nested.Deeper, Thing.Nested.Deeper()],
    "keyword arguments to new": lambda: Keywords(weight(), second=weight()),
    "chain of 200": chain,
    "slots": Slotted,
    "own state": OwnState,
    "list subclass": lambda: with_attributes(Listish([weight(), 1])),
    "dict subclass": lambda: with_attributes(Dictish(a=weight())),
    "collections": lambda: [
        Point(weight(), 1),
        collections.deque([weight()], maxlen=3),
        collections.defaultdict(list, a=[weight()]),
        collections.Counter("aab"),
    ],
    "odd keys": lambda: {(1, (2, "x")): 1, None: 2, 1.5: 3, Frozen("k"): 4, b"b": 5, Colour.RED: 6},
    "tensor as a key": lambda: {weight(): weight()},
    "numbers": lambda: [-1, 255, 256, 65536, 2**31, -(2**63), 2**64, 10**700, -0.0, np.nan, 1j],
    "text": lambda: [
        "",
        "é\ud800\n",
        "x" * 5000,
        "é" * 70_000,
        b"",
        b"\xff" * 5000,
        bytearray(b"a"),
    ],
    "numpy": lambda: [np.arange(3000.0), np.float64(2), np.ones((2, 3), order="F")],
    "long containers": lambda: [list(range(2500)), {n: str(n) for n in range(2500)}],
    "many shared objects": lambda: [[n] for n in range(600)] * 2,
    "tensor that knows its owner": tensor_that_knows_its_owner,
    "subclass in a cycle": subclass_cycle,
    "storage class beside a tensor": lambda: [torch.ones(2), torch.FloatStorage],
}


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("case", CASES)
def test_loads_as_the_original(case, protocol):
    value = [CASES[case](), weight()]
    try:
        source = save(value, "in.pt", pickle_protocol=protocol)
    except TypeError:
        assert (case, protocol) == ("slots", 1)  # Python itself cannot pickle that
        return
    report = ckptconv.convert(source, verify=True)
    assert_converted(load(report.output), load(source))
    assert codes(report, "warning") == []


def test_standard_library_values():
    value = [datetime.datetime(2020, 1, 2), decimal.Decimal("1.5"), range(3), slice(1, 2), ...]
    assert load(ckptconv.convert(save(value, "in.pt")).output) == value


def test_dill_functions_and_types():
    offset = weight()
    value = {"function": lambda x: x + offset, "type": set, "set": {1}}
    report = ckptconv.convert(save(value, "in.pt", pickle_module=dill))
    loaded = load(report.output, pickle_module=dill)
    assert_bits(loaded["function"](0), offset.float())
    assert (loaded["type"], loaded["set"]) == (set, {1})


def test_output_does_not_depend_on_the_hash_seed():
    source = save({"set": {f"member {n}" for n in range(50)}, "w": weight()}, "in.pt")
    outputs = set()
    for seed in "123":
        result = run("convert", source, env=os.environ | {"PYTHONHASHSEED": seed})
        assert result.returncode == 0
        outputs.add(source.with_name("in.mps.pt").read_bytes())
    assert len(outputs) == 1


@pytest.mark.parametrize("encoding", ["bytes", "latin1"])
def test_python_2_strings_stay_for_the_loader_to_decode(encoding):
    data = b"\x80\x02](U\x02\xff\xe9T\x2c\x01\x00\x00" + b"\xe9" * 300 + b"S'a\\xffb'\ne."
    report = ckptconv.convert(pickle_zip("in.pt", data))
    assert load(report.output, encoding=encoding) == pickle.loads(data, encoding=encoding)


def test_python_2_instances_and_text_opcodes():
    data = (
        b"(lp0\n(itest_pickles\nThing\np1\n(dp2\nS'a'\nI01\nsVb\\u00e9\nL12345678901234567890L\nsba"
        b"(ctest_pickles\nThing\noaF1.5\nag1\nac__builtin__\nunicode\na."
    )
    assert_converted(load(ckptconv.convert(pickle_zip("in.pt", data)).output), pickle.loads(data))


def test_a_module_named_like_a_python_2_one_is_not_renamed():
    report = ckptconv.convert(pickle_zip("in.pt", b"\x80\x03ccommands\nJob\n."))
    assert report.imports == ["commands.Job"]
    with pytest.raises(ModuleNotFoundError, match="commands"):
        load(report.output)


def test_extension_codes_are_refused():
    copyreg.add_extension(__name__, "Thing", 240)
    try:
        source = save(Thing(), "in.pt")
    finally:
        copyreg.remove_extension(__name__, "Thing", 240)
    with pytest.raises(ckptconv.ReadError, match="extension codes"):
        ckptconv.convert(source)


def test_a_selection_that_would_load_differently_is_refused():
    source = save({"owner": owned_set()}, "in.pt")
    with pytest.raises(ckptconv.ReadError, match="contain the object itself"):
        ckptconv.convert(source, select="owner.members")


def test_a_discarded_call_is_reported_and_left_out():
    call = pickle.dumps(Reduces(os.mkdir, ("marker",)), 2)[:-1]
    report = ckptconv.convert(pickle_zip("in.pt", call + b"0K\x07."))
    assert codes(report, "warning") == ["dangerous-import"] and not ckptconv.check("in.pt").ready
    assert {change.kind for change in report.changes} == {"call"}
    assert load(report.output) == 7
    assert not os.path.exists("marker")


@pytest.mark.parametrize("seed", range(3))
def test_runs_of_floats_and_strings_keep_their_values(seed):
    chance = random.Random(seed)
    words = ["X", "aX", "XX", "", "X\2\0\0\0ab", "é", "G" * 9, "w" * 24, "w" * 25, "\n"]
    common = [[1.5, -0.0, struct.unpack(">d", b"G" * 8)[0]], words[:3]]
    value = [
        chance.choice(words if chance.random() < 0.01 else common[n // 3000 % 2])
        for n in range(30_000)
    ]
    pickler = pickle.Pickler(held := io.BytesIO(), 2)
    pickler.fast = True  # so that no memo opcode comes between the strings
    pickler.dump({"items": value})
    pickle_zip("in.pt", held.getvalue())
    ckptconv.convert("in.pt", "out.pt")
    assert repr(torch.load("out.pt", weights_only=False)["items"]) == repr(value)
