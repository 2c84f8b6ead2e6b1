"""Distributed checkpoints, written by torch with every rank played in turn."""

import contextlib
import itertools
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_bits, files_in, load, weights_in
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import SerializationFormat, _StorageInfo

import ckptconv


def in_pieces(tensor, cuts, folder="step"):
    """One file a piece. Every other piece is stored transposed."""
    Path(folder).mkdir(exist_ok=True)
    spans = [
        list(itertools.pairwise([0, *at, size]))
        for at, size in zip(cuts, tensor.shape, strict=True)
    ]
    chunks, places = [], {}
    for rank, box in enumerate(itertools.product(*spans)):
        piece = tensor[tuple(slice(*span) for span in box)].clone(
            memory_format=torch.contiguous_format
        )
        if rank % 2 and piece.ndim > 1:
            piece = piece.mT.contiguous().mT
        path, corner = Path(folder, f"__{rank}_0.distcp"), torch.Size(start for start, _ in box)
        torch.save(piece, path)
        chunks.append(meta.ChunkStorageMetadata(corner, piece.shape))
        if piece.numel():
            places[meta.MetadataIndex("w", corner)] = _StorageInfo(
                path.name, 0, path.stat().st_size
            )
    stored = meta.TensorStorageMetadata(meta.TensorProperties(tensor.dtype), tensor.shape, chunks)
    whole = meta.Metadata({"w": stored}, {"w": ("w",)}, places)
    Path(folder, ".metadata").write_bytes(pickle.dumps(whole))
    return whole


@settings(max_examples=40)
@given(data=st.data(), shape=st.lists(st.integers(1, 6), max_size=3))
def test_any_split_is_joined(data, shape):
    cuts = [sorted(data.draw(st.lists(st.integers(0, size), max_size=2))) for size in shape]
    tensor = torch.randn(shape, dtype=torch.float64)
    in_pieces(tensor, cuts)
    for output in ("out.pt", "out.safetensors"):
        ckptconv.convert("step", output, verify=True)
        assert_bits(weights_in(output)["w"], tensor.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex128])
def test_pieces_that_cross_chunks(dtype):
    tensor = torch.randn(7, 601, 499).to(dtype)
    in_pieces(tensor, [[3], [], [100, 101]])
    assert_bits(load(ckptconv.convert("step", target="cpu").output)["w"], tensor)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_collectives": False}, {"serialization_format": SerializationFormat.SAFETENSORS}],
)
def test_nesting_and_other_values_are_as_torch_restores_them(options):
    state = {"model": {"a.weight": torch.randn(3, 2), "n": torch.tensor(3)}, "step": 12}
    state["opt"] = {"param_groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}
    writer = dcp.FileSystemWriter("step", **{k: v for k, v in options.items() if "format" in k})
    dcp.save(
        state, storage_writer=writer, no_dist=True, use_collectives="use_collectives" not in options
    )
    checked = ckptconv.check("step")
    assert (checked.ready, checked.source_format) == (False, "distributed")
    report = ckptconv.convert("step")
    assert report.output == "step.mps.pt" and report.weights_only
    torch.testing.assert_close(torch.load(report.output), state, rtol=0, atol=0)


def without_a_chunk(whole):
    del whole.state_dict_metadata["w"].chunks[1]


def without_a_place(whole):
    whole.storage_data.popitem()


def overlapping(whole):
    whole.state_dict_metadata["w"].chunks[0].sizes = torch.Size([3, 4])


def leading_outside(whole):
    next(iter(whole.storage_data.values())).relative_path = "../secret"


def flip_a_bit(_):
    path = Path("step/__0_0.distcp")
    path.write_bytes(path.read_bytes().replace(b"\0\0\x80?", b"\1\0\x80?", 1))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (without_a_chunk, "piece of w is missing"),
        (without_a_place, r"piece of w at \[2, 0\] is missing"),
        (overlapping, r"w at \[0, 0\] and \[2, 0\] overlap"),
        (leading_outside, "outside its folder"),
        (flip_a_bit, "tensor w .* CRC"),
        (lambda _: Path("step/__1_0.distcp").unlink(), "__1_0.distcp is missing"),
        (lambda _: Path("step/__1_0.distcp").write_bytes(b"PK"), "__1_0.distcp is cut short"),
    ],
)
def test_a_bad_piece_is_named(damage, words):
    whole = in_pieces(torch.ones(4, 4), [[2], []])
    damage(whole)
    Path("step/.metadata").write_bytes(pickle.dumps(whole))
    before = files_in(".")
    with pytest.raises(ckptconv.ReadError, match=words):
        ckptconv.convert("step", "out.pt")
    assert files_in(".") == before


@pytest.mark.parametrize("distributed", [False, True])
def test_the_safetensors_form_is_ready_only_if_it_is_whole(distributed):
    writer = dcp.HuggingFaceStorageWriter("step", save_distributed=distributed)
    dcp.save({"w": torch.ones(2)}, storage_writer=writer, no_dist=True)
    (file,) = Path("step").rglob("*.safetensors")
    assert ckptconv.check(file).ready != distributed


def test_a_ranks_own_metadata_must_not_be_missing():
    dcp.save({"w": torch.ones(2)}, checkpoint_id="step", no_dist=True, use_collectives=False)
    Path("step/__1_0.distcp").write_bytes(Path("step/__0_0.distcp").read_bytes())
    with pytest.raises(ckptconv.ReadError, match=r"__1\.metadata is missing"):
        ckptconv.check("step")


@pytest.mark.filterwarnings("ignore")
def test_a_flipped_bit_in_the_metadata_never_gives_a_smaller_checkpoint():
    state = {"model": {"a": torch.ones(2), "b": torch.ones(3)}, "step": 4}
    dcp.save(state, checkpoint_id="flipped", no_dist=True)
    whole = Path("flipped/.metadata").read_bytes()
    for at in range(len(whole)):
        Path("flipped/.metadata").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with contextlib.suppress(ckptconv.ReadError):
            assert ckptconv.check("flipped").tensors == 2, at
