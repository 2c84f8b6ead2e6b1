"""torch's dtypes, and how each format spells them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    name: str
    size: int
    kind: str  # float, complex, int, quantized or opaque
    storage: str | None = None  # "Float" as in torch.FloatStorage; None is saved untyped
    safetensors: str | None = None
    numpy: str | None = None
    script: int | None = None  # the ScalarType number in TorchScript code

    @property
    def unit(self) -> int:
        """Bytes in one number: a complex element holds two."""
        return self.size // 2 if self.kind == "complex" else self.size

    @property
    def is_float8(self) -> bool:
        return self.name.startswith("float8")


FLOAT64 = DType("float64", 8, "float", "Double", "F64", "<f8", 7)
FLOAT32 = DType("float32", 4, "float", "Float", "F32", "<f4", 6)
FLOAT16 = DType("float16", 2, "float", "Half", "F16", "<f2", 5)
BFLOAT16 = DType("bfloat16", 2, "float", "BFloat16", "BF16", None, 15)
COMPLEX128 = DType("complex128", 16, "complex", "ComplexDouble", None, "<c16", 10)
COMPLEX64 = DType("complex64", 8, "complex", "ComplexFloat", "C64", "<c8", 9)
BCOMPLEX32 = DType("bcomplex32", 4, "complex")  # two bfloat16
UINT8 = DType("uint8", 1, "int", "Byte", "U8", "|u1")
FLOAT4 = DType("float4_e2m1fn_x2", 1, "opaque", None, "F4")

ALL = (
    FLOAT64,
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    COMPLEX128,
    COMPLEX64,
    UINT8,
    FLOAT4,
    DType("complex32", 4, "complex"),
    BCOMPLEX32,
    DType("int64", 8, "int", "Long", "I64", "<i8"),
    DType("int32", 4, "int", "Int", "I32", "<i4"),
    DType("int16", 2, "int", "Short", "I16", "<i2"),
    DType("int8", 1, "int", "Char", "I8", "|i1"),
    DType("bool", 1, "int", "Bool", "BOOL", "|b1"),
    DType("uint16", 2, "int", None, "U16", "<u2"),
    DType("uint32", 4, "int", None, "U32", "<u4"),
    DType("uint64", 8, "int", None, "U64", "<u8"),
    DType("float8_e4m3fn", 1, "float", None, "F8_E4M3"),
    DType("float8_e5m2", 1, "float", None, "F8_E5M2"),
    DType("float8_e4m3fnuz", 1, "float", None, "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", 1, "float", None, "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", 1, "opaque", None, "F8_E8M0"),  # exponents only: a scale, not a weight
    DType("float8_e5m3fnu", 1, "opaque"),  # an unsigned scale, which reaches past float16
    DType("qint8", 1, "quantized", "QInt8"),
    DType("quint8", 1, "quantized", "QUInt8"),
    DType("qint32", 4, "quantized", "QInt32"),
    DType("quint4x2", 1, "quantized", "QUInt4x2"),
    DType("quint2x4", 1, "quantized", "QUInt2x4"),
    DType("bits16", 2, "opaque"),
    *(DType(name, 1, "opaque") for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")),
    *(DType(f"{sign}int{bits}", 1, "opaque") for sign in ("", "u") for bits in range(1, 8)),
)

BY_NAME = {d.name: d for d in ALL}
BY_GLOBAL = {f"torch.{d.name}": d for d in ALL}
BY_STORAGE = {f"{d.storage}Storage": d for d in ALL if d.storage}
BY_TENSOR_TYPE = {f"{d.storage}Tensor": d for d in ALL if d.storage}
BY_SAFETENSORS = {d.safetensors: d for d in ALL if d.safetensors}
SHORT_NAMES = {"fp16": FLOAT16, "half": FLOAT16, "bf16": BFLOAT16, "fp32": FLOAT32}
BY_NUMPY = {d.numpy[1:]: d for d in ALL if d.numpy}

RANGES = {  # the smallest and the largest magnitude of each dtype that a cast can give
    FLOAT32: (2.0**-149, float.fromhex("0x1.fffffep127")),
    FLOAT16: (2.0**-24, 65504.0),
    BFLOAT16: (2.0**-133, float.fromhex("0x1.fep127")),
}

# These pack several elements into a byte, so shapes and strides do not measure their storage.
PACKED = (BY_NAME["quint4x2"], BY_NAME["quint2x4"])
