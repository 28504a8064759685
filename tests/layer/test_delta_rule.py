"""The gated delta rule over a forest of documents, against its definition token by token."""

import pytest
import torch
from harness import DEVICE, error
from hypothesis import given, settings
from hypothesis import strategies as st

from rooftile.layer import graphs
from rooftile.layer.recurrent import delta_rule, fixed, fla_tuning
from rooftile.layer.recurrent.delta_rule import DeltaOperands
from rooftile.layer.recurrent.history import BatchHistory
from rooftile.layer.recurrent.mixers import Filter
from rooftile.layer.recurrent.on_device import DeviceHistory
from rooftile.ops.attention.reach import cut_where_changed


def operands_for(tokens, channels=4, dtype=torch.float64):
    generator = torch.Generator().manual_seed(tokens)
    q, k, v, decay, strength = (
        torch.randn(1, tokens, *shape, generator=generator, dtype=torch.float64).to(DEVICE)
        for shape in [(1, channels), (1, channels), (2, 2 * channels), (2,), (2,)]
    )
    found = q.to(dtype), k.to(dtype), v.to(dtype), -(3 * decay - 3).exp(), strength.sigmoid().to(dtype)
    return [x.float() if x.dtype != dtype else x for x in found]


def paths(sizes, parents):
    """List each document's tokens, after those of its ancestors."""
    found, start = [], 0
    for size, parent in zip(sizes, parents, strict=True):
        found.append((found[parent] if parent >= 0 else []) + list(range(start, start + size)))
        start += size
    return found


def by_definition(sizes, parents, q, k, v, decay, strength):
    q, k = (x[0] / (x[0].square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    outputs, last = [], []
    for path, size, parent in zip(paths(sizes, parents), sizes, parents, strict=True):
        state = last[parent] if parent >= 0 else v.new_zeros(2, k.shape[2], v.shape[3])
        for i in path[-size:]:
            state = state * decay[0, i, :, None, None].exp()
            change = strength[0, i, :, None] * (v[0, i] - (k[i, :, :, None] * state).sum(1))
            state = state + k[i, :, :, None] * change[:, None]
            outputs.append((q[i, :, :, None] * state).sum(1) / q.shape[2] ** 0.5)
        last.append(state)
    return torch.stack(outputs)[None]


def with_gradients(function, operands):
    output = function(*(operands := [x.detach().requires_grad_() for x in operands]))
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return output, *torch.autograd.grad(output, operands, upstream)


@st.composite
def forests(draw):
    """The documents come by generation, as those of a layout do."""
    parents, eldest = [-1] * draw(st.integers(1, 3)), 0
    for count in draw(st.lists(st.integers(1, 3), max_size=2)):
        born = [draw(st.integers(eldest, len(parents) - 1)) for _ in range(count)]
        parents, eldest = parents + born, len(parents)
    return [draw(st.sampled_from([1, 2, 3, 17, 64, 65, 130])) for _ in parents], parents


@settings(max_examples=12)
@given(forests())
def test_the_rule_on_any_forest(forest):
    history, operands = BatchHistory(*forest, DEVICE), operands_for(sum(forest[0]))
    found = with_gradients(lambda *x: history.delta_rule(DeltaOperands(*x)), operands)
    expected = with_gradients(lambda *x: by_definition(*forest, *x), operands)
    torch.testing.assert_close(found, expected)


@settings(max_examples=12)
@given(forests(), st.integers(1, 5))
def test_a_convolution_reads_on_into_the_ancestors(forest, taps):
    x, weight = (
        torch.randn(shape, dtype=torch.float64, device=DEVICE) for shape in [(1, sum(forest[0]), 2), (2, taps)]
    )
    rows = (torch.nn.functional.pad(x[:, path].mT, (taps - 1, 0)) for path in paths(*forest))
    whole = (torch.conv1d(row, weight[:, None], groups=2).mT for row in rows)
    expected = torch.cat([y[:, -size:] for y, size in zip(whole, forest[0], strict=True)], 1)
    torch.testing.assert_close(BatchHistory(*forest, DEVICE).convolve(x, Filter(weight, None, False)), expected)


@settings(max_examples=12)
@given(st.integers(1, 3), st.sampled_from([1, 5, 64, 65, 130]), st.sampled_from([None, 0.02, 0.3, 1]))
def test_a_history_on_the_device_is_the_one_on_the_host(rows, length, share_of_starts):
    labels = (torch.rand(rows, length) < (share_of_starts or 0)).cumsum(1).to(DEVICE)
    bounds = cut_where_changed(labels)[0]
    on_host = BatchHistory([size for size in bounds.diff().tolist() if size], None, DEVICE)
    on_device = DeviceHistory((rows, length), bounds if share_of_starts else None, DEVICE)
    operands = [x.view(rows, length, *x.shape[2:]) for x in operands_for(rows * length)]
    filter = Filter(torch.randn(2, 4, dtype=torch.float64, device=DEVICE), None, True)

    def results_of(history):
        rule = with_gradients(lambda *x: history.delta_rule(DeltaOperands(*x)), operands)
        return *rule, history.convolve(operands[4], filter)

    torch.testing.assert_close(results_of(on_device), results_of(on_host))


def test_a_nan_stays_in_its_document():
    operands = operands_for(9)
    operands[2][0, 3] = torch.nan
    found = with_gradients(lambda *x: BatchHistory([3, 2, 4], None, DEVICE).delta_rule(DeltaOperands(*x)), operands)
    assert all(x[0, :3].isfinite().all() and x[0, 5:].isfinite().all() for x in found)


def test_one_token_at_a_time():
    operands, state = operands_for(7), torch.zeros(1, 2, 4, 8, dtype=torch.float64, device=DEVICE)
    found = [delta_rule.step(DeltaOperands(*[x[:, i] for x in operands]), state) for i in range(7)]
    torch.testing.assert_close(torch.stack(found, 1), by_definition([7], [-1], *operands))


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [64, 128])
def test_flash_linear_attention_on_a_forest(channels):
    operands, forest = operands_for(200, channels, torch.bfloat16), ([70, 3, 1, 66, 60], [-1, -1, 0, 0, 3])
    operands[2] = operands[2][..., :128].contiguous()
    if reason := delta_rule.why_in_pytorch(operands[0]):
        pytest.skip(reason)
    found = with_gradients(lambda *x: BatchHistory(*forest, DEVICE).delta_rule(DeltaOperands(*x)), operands)
    exact = with_gradients(lambda *x: by_definition(*forest, *x), [x.double() for x in operands])
    in_bf16 = with_gradients(lambda *x: by_definition(*forest, *x), [x.bfloat16() for x in operands])
    for ours, theirs, wanted in zip(found, in_bf16, exact, strict=True):
        assert error(ours, wanted) <= 2 * error(theirs, wanted)


def test_each_tuned_setting_is_one_of_flash_linear_attentions_candidates():
    pytest.importorskip("fla")
    if DEVICE.type == "cpu" or torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the library's candidates depend on the GPU")
    tuners = fla_tuning.autotuners()
    assert {name for name, _ in tuners} == fla_tuning.SETTINGS.keys()
    for name, tuner in tuners:
        assert any(fla_tuning.SETTINGS[name].items() <= x.all_kwargs().items() for x in tuner.configs), name


@given(st.lists(st.integers(1, 200), min_size=1, max_size=40), st.integers(0, 300))
def test_a_fixed_historys_shapes_depend_only_on_the_row_and_the_count_of_documents(sizes, spare):
    row = graphs.size_for(sum(sizes) + fixed.least_filler(len(sizes)) + spare)
    positions, bounds, chunks = history = fixed.FixedHistory.of(sizes, row, "cpu")
    assert [x.shape for x in history] == [x.shape for x in fixed.FixedHistory.of([1] * len(sizes), row, "cpu")]
    assert bounds.diff()[: len(sizes)].tolist() == sizes and bounds[-1] == row
    starts = [[number, i] for number, size in enumerate(bounds.diff().tolist()) for i in range(-(-size // 64))]
    assert chunks.tolist() == starts
    assert positions[0].tolist() == [i for size in sizes for i in range(size)] + [-1] * (row - sum(sizes))
