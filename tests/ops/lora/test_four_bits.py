"""The kernel that makes a matrix of a 4-bit weight, against its formula and against bitsandbytes."""

import pytest
import specs
import torch
from harness import DTYPES, close, equal, poisoned, randn
from hypothesis import given
from hypothesis import strategies as st

from rooftile.integrations.bitsandbytes import dequantize, in_nf4
from rooftile.ops.lora.four_bits import dequantize_four_bits
from rooftile.ops.moe import mxfp4

pytestmark = pytest.mark.usefixtures("kernels")


def decoded(codes, book):
    return book.table.double()[codes.long()] * book.scales.double().repeat_interleave(book.group)[: len(codes)]


@given(
    rows=st.integers(1, 9),
    groups=st.integers(1, 40),
    group=st.sampled_from([32, 64, 4096]),
    dtype=st.sampled_from(DTYPES),
    outer=st.sampled_from([0, 256]),
)
def test_against_the_formula(rows, groups, group, dtype, outer, backend, monkeypatch):
    monkeypatch.setattr("rooftile.ops.lora.four_bits._PIECE", 1000)
    packed, form = specs.four_bits(rows, groups, group, dtype, outer)
    scales = decoded(form.elements.scales, form.scales) + form.offset if outer else form.elements.scales
    exact = decoded(torch.stack([packed // 16, packed % 16], 1).flatten(), form.elements._replace(scales=scales))
    with poisoned():
        found = dequantize_four_bits("torch" if backend == "torch" else "triton", packed, form)
    assert (found.shape, found.dtype) == ((rows, groups * group), dtype)
    close(found.flatten(), exact, rel=torch.finfo(dtype).eps, abs=1e-5)


def quantized(shape, dtype=torch.bfloat16, **options):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(randn(*shape, dtype=dtype), **options)
    return packed, state, functional.dequantize_4bit(packed, state)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_as_bitsandbytes_stores_it(kind, nested, storage, launches):
    options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
    packed, state, expected = quantized((200, 96), torch.float32, **options)
    close(dequantize(packed, state), expected)
    assert [name for name, *_ in launches] == ["_dequantize"]


@pytest.mark.parametrize("unusual", ["a partial group", "transposed", "a rounded table"])
def test_bitsandbytes_keeps_what_is_unusual(unusual, launches):
    packed, state, expected = quantized((5, 64 if unusual != "a partial group" else 70), quant_type="nf4")
    if unusual == "transposed":
        packed, expected = packed.T, expected.T
    if unusual == "a rounded table":
        state.code = state.code.bfloat16()
    equal(dequantize(packed, state), expected)
    assert not launches


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_mxfp4_as_transformers_reads_it(dtype, backend):
    """The exponents are those whose powers of 2 the dtype holds with every code."""
    theirs = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    stored = specs.mxfp4(3, 37, 9, (116, 140) if dtype == torch.float16 else (2, 252))
    stack, expected = mxfp4.stack_of(*stored, dtype), theirs(*stored, dtype=dtype)
    with poisoned():
        equal(stack.dequantize(), expected)
        equal(stack[-1].T.dequantize(), expected[-1].T)


def test_a_stack_in_nf4_has_bitsandbytes_codes(backend):
    """An expert has 150 groups, so each run of 256 scales is shared between experts."""
    functional, weights = pytest.importorskip("bitsandbytes.functional"), randn(5, 100, 96)
    packed, state = functional.quantize_4bit(weights, compress_statistics=True, quant_type="nf4")
    stack, expected = in_nf4(weights), functional.dequantize_4bit(packed, state)
    equal(stack.packing.codes, packed.flatten())
    equal(stack.packing.form.elements.scales, state.absmax)
    close(stack.dequantize(), expected)
    close(stack.mT[3].dequantize(), expected[3].T)
