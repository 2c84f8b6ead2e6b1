"""Mutations that keep a pickle or a text well formed, and so reach the code behind the parser."""

import pickle
import pickletools
import re

_VALUES = [None, True, False, 0, 1, -1, 2, 7, 48, 1 << 31, 1 << 61, 1 << 70, 1.5, float("nan")]
_VALUES += ["", "a", "0", "cuda:0", "meta", "\ud800", "module.x", "f8", "__metadata__"]
_VALUES += [(), (0,), (1 << 61, 0), ("a", 1), [], [1], [[1, 2]], {}, {1: 2}, {"a": None}]
VALUES = [pickletools.optimize(pickle.dumps(value, 2))[2:-1] for value in _VALUES]
VALUES += [b"C\x01a", b"U\x01\xff", b"\x8f", b"(\x91"]
VALUES += [b"\x8b\xd0\x07\0\0" + byte * 2000 for byte in (b"\x01", b"\x81")]  # too long for str()
VALUES += [b"ca\nb\n", b"ca\nb\n)R", b"ctorch\nfloat64\n", b"X\0\x10\0\0" + b"a" * 4096]
VALUES += [b"B\0\x10\0\0" + b"\xff" * 4096, b"X\0\x10\0\0" + b"\xff" * 4096]
_WRAPPERS = [b"\x85", b"2\x86", b"2a", b"2b", b"22s", b")R", b"Nb", b"}b", b"N}\x86b", b"20"]
_WORDS = re.compile(rb'"[^"\n]*"|\w+|\s+|.', re.DOTALL)
WORDS = [b"7", b"-1", b"null", b"None", b"[]", b"{}", b"()", b"1e999", b'"\\ud800"', b'"\\u0000"']
WORDS += [b'""', b"9" * 5000, b"0x" + b"f" * 4000, b"\n", b"\r", b"\x0c", b"\xff", b"*", b":"]
WORDS += [b"[" * depth + b"]" * depth for depth in (150, 980, 1400)]


def opcodes(data):
    """The bytes of each instruction of a pickle."""
    starts = [at for _, _, at in pickletools.genops(data)]
    return [data[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def mutate_pickle(data, random, others=()):
    """`data` must be well formed. Parts of one of the `others` may be spliced into it."""
    ops, pool = opcodes(data), opcodes(random.choice(others or [data]))
    whole = b"".join(op for op in pool if op[:1] not in (pickle.PROTO, pickle.FRAME, pickle.STOP))
    for _ in range(random.choice((1, 1, 1, 2, 3))):
        at = random.randrange(len(ops))
        fetches = [b"h" + op[1:] for op in ops[:at] if op[:1] == b"q"]
        fetches += [b"h%c" % n for n in range(min(ops[:at].count(pickle.MEMOIZE), 256))]
        value = random.choice(random.choice((VALUES, VALUES, fetches or VALUES, [whole])))
        choice = random.randrange(8)
        if choice < 3:
            ops.insert(at, pickle.POP + value)
        elif choice == 3:
            ops.insert(at, random.choice((value + b"b", value + b"a", random.choice(_WRAPPERS))))
        elif choice == 4:
            ops.insert(at, random.choice((pickle.POP, value)))
        elif choice == 5:
            ops[at] = value
        else:
            kind = random.choice((b"c", b"X", ops[at][:1]))
            places = [n for n, op in enumerate(ops) if op[:1] == kind] or [at]
            alike = [op for op in (*ops, *pool) if op[:1] == kind] or VALUES
            ops[random.choice(places)] = random.choice(alike)
    return b"".join(ops)


def mutate_text(data, random):
    words = _WORDS.findall(data) or [b""]
    for _ in range(random.choice((1, 1, 2, 3))):
        at = random.randrange(len(words))
        words[at : at + random.randrange(3)] = [random.choice(random.choice((words, WORDS)))]
    return b"".join(words)


def mutate_bytes(data, random):
    """Mostly in place, so that offsets stay valid, and mostly outside padding."""
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        at = max(random.choices(range(len(data)), k=4), key=lambda place: data[place] != 0)
        size = random.choice((1, 2, 4, 8))
        choice = random.randrange(8)
        if choice < 4:
            data[at] ^= 1 << random.randrange(8)
        elif choice < 6:
            data[at : at + size] = random.choice((b"\0", b"\xff", random.randbytes(1))) * size
        elif choice == 6:
            data[at:at] = random.randbytes(size)
        else:
            del data[at : at + size]
    return repair_tar(data)


def repair_tar(data):
    """Give each tar header the checksum that fits it, as a reader stops at one that does not."""
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)
