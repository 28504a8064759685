import itertools
import math
from functools import partial

import pytest
import specs
import torch
from harness import DEVICE, DTYPES, check, close, differentiate, error, kernels_only, matmul_work, randn, tensor
from hypothesis import given
from hypothesis import strategies as st
from tuning import SMALL_TILES

import rooftile
from rooftile.bench.timing import peak_memory
from rooftile.ops.grpo import reference
from rooftile.ops.grpo.objective import LOSS_TYPES
from rooftile.ops.head import chunks

pytestmark = pytest.mark.usefixtures("backend")
SOURCES = {"grpo_loss": specs.logits, "linear_grpo_loss": specs.head}


@pytest.fixture(params=SOURCES)
def name(request):
    return request.param


def completions(name, lengths, classes=33, dtype=torch.float32, longest=None):
    """Make sequences of these lengths, with per-token values wherever allowed, and NaN in the padding."""
    shape = len(lengths), longest or max(lengths)
    inputs = specs.completions(SOURCES[name], shape, classes, dtype)
    inputs["mask"] &= torch.arange(shape[1], device=DEVICE) < tensor(lengths)[:, None]
    inputs |= {
        "advantages": randn(*shape) + 0.7,
        "vllm_is_ratio": (1 + randn(*shape, scale=0.1)) * (randn(*shape) > -1),
    }
    for key, x in inputs.items():
        if key not in ("mask", "linear_weight"):
            x[~inputs["mask"]] = math.nan if x.is_floating_point() else 2**40
    return inputs


def check_op(name, inputs, frozen=(), own=(), **options):
    ours, theirs = (partial(getattr(module, name), **options) for module in (rooftile, reference))
    return check(partial(ours, **dict(own)), theirs, inputs, frozen)


def uniform(shape, **options):
    """Return the result for zero logits and an advantage of 1."""
    tokens = torch.zeros(shape[:2], dtype=torch.int64, device=DEVICE)
    return rooftile.grpo_loss(torch.zeros(shape, device=DEVICE), tokens, tensor([1.0] * shape[0]), **options)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.thin
def test_every_type_with_nan_in_the_padding(name, loss_type, level):
    options = {"loss_type": loss_type, "importance_sampling_level": level, "beta": 0.3, "delta": 1.1, "softcap": 9}
    check_op(
        name, completions(name, [5, 0, 3, 4]), return_entropy=True, use_bias_correction_kl=level == "token", **options
    )


@pytest.mark.parametrize("loss_type", ["grpo", "vespo"])
@pytest.mark.thin
def test_sequences_of_several_blocks(loss_type, profile):
    profile("sm90", **SMALL_TILES)
    inputs = completions("grpo_loss", [70, 131], 3)
    inputs["old_logprobs"] = reference.grpo_loss(**inputs).logprobs + randn(2, 131, scale=0.02)
    check_op("grpo_loss", inputs, loss_type=loss_type, importance_sampling_level="sequence", beta=0.1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(("frozen", "skip_ignored"), [((), True), ((), False), (["linear_weight"], True)], ids=str)
@pytest.mark.usefixtures("large_head")
def test_chunks(dtype, level, frozen, skip_ignored, profile):
    profile("sm90")
    own = {"max_workspace_bytes": 7 * 320 * dtype.itemsize, "skip_ignored": skip_ignored}
    inputs = completions("linear_grpo_loss", [0, 3, 4, 17, 0, 9], 320, dtype)
    inputs["advantages"] = inputs["advantages"].abs()
    check_op("linear_grpo_loss", inputs, frozen, own, loss_type="sapo", importance_sampling_level=level)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("skip_ignored", [True, False])
@pytest.mark.usefixtures("large_head")
def test_every_type_over_chunks(loss_type, level, skip_ignored):
    """Chunks of 5 tokens cut through sequences, and one sequence is longer than two of them."""
    own = {"max_workspace_bytes": 5 * 64 * 4, "skip_ignored": skip_ignored}
    options = {"loss_type": loss_type, "importance_sampling_level": level, "beta": 0.3, "delta": 1.1}
    check_op("linear_grpo_loss", completions("linear_grpo_loss", [3, 0, 12, 4]), (), own, **options)


@pytest.mark.parametrize("entropy", [False, True])
def test_a_policy_equals_its_own_reference(entropy, profile):
    profile("sm90")
    inputs = specs.sampled(specs.head, (2, 9), 320, torch.bfloat16)
    with torch.no_grad():
        before = rooftile.linear_token_logprobs(**inputs, return_entropy=not entropy).logprobs
    inputs["linear_weight"].requires_grad_()
    options = {"mask": inputs["tokens"] != -100, "advantages": randn(2), "ref_logprobs": before, "beta": 0.1}
    result = rooftile.linear_grpo_loss(**inputs, **options, return_entropy=entropy)
    assert torch.equal(result.logprobs, before)
    assert result.kl == 0


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@given(lengths=st.lists(st.integers(0, 40), max_size=12), chunk=st.integers(1, 30), room=st.integers(0, 60))
def test_groups_hold_whole_sequences(lengths, chunk, room):
    groups = chunks.whole_sequences(lengths, chunk, chunk + room)
    spans, ends = list(itertools.chain(*groups)), list(itertools.accumulate(lengths))
    assert [i for span in spans for i in range(span.start, span.stop)] == list(range(sum(lengths)))
    assert all(0 < span.stop - span.start <= chunk + room for span in spans)
    assert all(group[-1].stop in ends for group in groups)
    assert all(len(group) == 1 or group[-1].stop - group[0].start in lengths for group in groups)
    if room >= max(lengths, default=0):
        assert len(spans) <= math.ceil(sum(lengths) / chunk)


@pytest.mark.parametrize(
    ("lengths", "level", "frozen", "rows"),
    [
        ([8, 1, 3], "token", (), 3 * 12),
        ([4, 1, 3], "sequence", (), 3 * 8),
        # Of a sequence that is two chunks long, the first is computed again.
        ([8, 1, 3], "sequence", (), 3 * 12 + 4),
        ([8, 1, 3], "sequence", ["linear_weight"], 2 * 12),
    ],
)
@pytest.mark.usefixtures("large_head")
def test_matmul_work(lengths, level, frozen, rows):
    inputs = specs.sampled(specs.head, (3, 9), 64, torch.float32)
    inputs |= {"advantages": randn(3), "mask": torch.arange(9, device=DEVICE) < tensor(lengths)[:, None]}
    inputs["tokens"].clamp_(min=0)
    function = partial(rooftile.linear_grpo_loss, importance_sampling_level=level, max_workspace_bytes=4 * 64 * 4)
    assert matmul_work(partial(differentiate, function, inputs, frozen=frozen)) == rows * 64 * 40


def test_a_long_sequence_in_bounded_memory(backend):
    if backend != "torch" and DEVICE.type == "cpu":
        pytest.skip("too slow in the interpreter")
    inputs = specs.sampled(partial(specs.head, hidden=8), (1, 4096), 16384, torch.float32) | {"advantages": randn(1)}
    inputs["tokens"].clamp_(min=0)
    function = partial(rooftile.linear_grpo_loss, importance_sampling_level="sequence", max_workspace_bytes=2**22)
    step = partial(differentiate, function, inputs)
    step()
    # All the logits would take 256 MiB. The PyTorch back end adds temporaries of the workspace's size.
    assert peak_memory(step, DEVICE) < (6 if backend != "torch" else 18) * 2**20


def test_an_unused_last_position(name):
    inputs = completions(name, [3, 2], longest=4)
    inputs |= {k: x[:, :-1] for k, x in inputs.items() if k not in ("logits", "input", "linear_weight")}
    check_op(name, inputs, return_entropy=True)


def test_overwriting():
    inputs = completions("grpo_loss", [3, 2])
    expected, upstream = differentiate(rooftile.grpo_loss, inputs)
    found, _ = differentiate(rooftile.nn.GRPOLoss(overwrite_input=True), inputs, upstream)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found["d logits"].data_ptr() == inputs["logits"].data_ptr()


def test_only_the_loss_is_differentiable(name):
    inputs = {k: x.requires_grad_(x.is_floating_point()) for k, x in completions(name, [3, 2]).items()}
    result = getattr(rooftile, name)(**inputs, beta=0.1, return_entropy=True)
    assert [field for field, x in vars(result).items() if x.requires_grad] == ["loss"]
    result.loss.backward()
    assert {k for k, x in inputs.items() if x.grad is not None} <= {"logits", "input", "linear_weight"}
    assert getattr(rooftile, name)(**inputs).kl is None


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_all_masked(name, loss_type):
    results = check_op(name, completions(name, [0, 0], longest=2), loss_type=loss_type, beta=0.1)
    assert not any(x.any() for x in results.values())


def test_small_grid_axis(backend):
    if backend != "torch" and DEVICE.type == "cpu":
        pytest.skip("too slow in the interpreter")
    close(uniform((1, 65536, 8), loss_type="grpo").loss, -1)


@pytest.mark.parametrize("form", [int, tensor])
def test_normalizer(form):
    close(uniform((1, 2, 4), normalizer=form(8)).loss, -0.25)
    close(uniform((1, 2, 4), normalizer=form(8), vllm_is_ratio=tensor([0.5])).loss, -0.125)
    close(uniform((1, 2, 4), normalizer=form(0)).loss, 0)


def test_masked_overflow():
    logits = tensor([[[0.0, 1], [0, 100]]])

    def run(length, **more):
        tokens, ref = tensor([[0] * length]), tensor([[0.0] * length])
        function = partial(rooftile.grpo_loss, tokens=tokens, advantages=tensor([1.0]), ref_logprobs=ref, beta=0.04)
        return differentiate(lambda logits: function(logits, **more).loss, {"logits": logits}, [tensor(1.0)])[0]

    torch.testing.assert_close(run(2, mask=tensor([[1, 0]])), run(1), rtol=0, atol=0)


def test_a_ratio_that_overflows_is_clipped():
    inputs = {
        "logits": randn(1, 1, 4),
        "tokens": tensor([[0]]),
        "advantages": tensor([1.0]),
        "old_logprobs": tensor([[-200.0]]),
    }
    results, _ = differentiate(rooftile.grpo_loss, inputs)
    close(results["output 0"], -1.2)
    close(results["d logits"], 0)


@kernels_only
def test_a_tiny_kl_keeps_its_digits():
    now = uniform((1, 1, 4)).logprobs
    close(uniform((1, 1, 4), ref_logprobs=now + 2**-10, beta=1).kl, math.expm1(2**-10) - 2**-10)


@pytest.mark.parametrize("loss_type", LOSS_TYPES[3:7])
@pytest.mark.parametrize("spoiled", ["advantages", "old_logprobs", "vllm_is_ratio"])
def test_nan_is_not_lost(loss_type, spoiled):
    inputs = completions("grpo_loss", [3]) | {"mask": None, "tokens": tensor([[0, 1, 2]])}
    inputs = {k: x.nan_to_num() if k != "mask" else x for k, x in inputs.items()}
    inputs[spoiled][0, 1] = math.nan
    assert rooftile.grpo_loss(**inputs, loss_type=loss_type).loss.isnan()


@pytest.mark.parametrize("frozen", [(), ["linear_weight"]], ids=str)
def test_fp16_underflow(frozen):
    inputs = {
        "input": tensor([[[1, 0]] * 2], torch.half),
        "linear_weight": tensor([[0, 0]] + [[0, 1]] * 32767, torch.half),
    }
    function = partial(rooftile.linear_grpo_loss, tokens=tensor([[0, 0]]), advantages=tensor([1.0]), normalizer=2048)
    results, _ = differentiate(lambda **x: function(**x).loss, inputs, [tensor(1024.0)], frozen)
    close(results["d input"][..., 1], 32767 * 2**-16, rel=2**-10)
    if not frozen:
        close(results["d linear_weight"][1:, 0], 2 * 2**-16, rel=0)


def test_autocast():
    inputs = completions("linear_grpo_loss", [5, 3])
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found, upstream = differentiate(rooftile.linear_grpo_loss, inputs)
    narrow = inputs | {k: inputs[k].bfloat16() for k in ("input", "linear_weight")}
    for key, expected in differentiate(rooftile.linear_grpo_loss, narrow, upstream)[0].items():
        assert found[key].dtype == torch.float32
        assert error(found[key], expected.double()) == 0


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU it is an assert, which ends the process")
@pytest.mark.parametrize("token", [33, -100])
def test_a_bad_token(name, token):
    inputs = completions(name, [2]) | {"tokens": tensor([[0, token]]), "mask": None}
    with pytest.raises(IndexError, match=rf"tokens must be in \[0, 33\) wherever the mask is set, got {token}"):
        getattr(rooftile, name)(**inputs)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"loss_type": "ppo"}, ValueError, "loss_type must be one of 'grpo'"),
        ({"importance_sampling_level": "batch"}, ValueError, "importance_sampling_level must be one of"),
        ({"advantages": randn(3)}, ValueError, r"advantages must have shape \(2,\) or \(2, 3\), got \(3,\)"),
        ({"advantages": [1.0, 2.0]}, TypeError, "advantages must be a tensor"),
        ({"old_logprobs": randn(2)}, ValueError, r"old_logprobs must have shape \(2, 3\)"),
        ({"mask": randn(2, 4)}, ValueError, r"mask must have shape \(2, 3\)"),
        ({"ref_logprobs": None, "beta": 0.1}, ValueError, "ref_logprobs must be a tensor when beta"),
        ({"vllm_is_ratio": randn(2), "loss_type": "vespo"}, ValueError, r"vllm_is_ratio must have shape \(2, 3\)"),
        ({"normalizer": 3, "loss_type": "grpo"}, ValueError, "normalizer needs a loss_type of bnpo.* got 'grpo'"),
        ({"sapo_temperature_neg": 0}, ValueError, "sapo_temperature_neg must be"),
        ({"max_completion_length": 0}, ValueError, "max_completion_length must be"),
    ],
)
def test_bad_arguments(name, change, kind, message, launches):
    with pytest.raises(kind, match=message):
        getattr(rooftile, name)(**completions(name, [3, 3]) | change)
    assert not launches
