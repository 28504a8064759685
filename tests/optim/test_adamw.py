"""AdamW's steps, against PyTorch's in fp64."""

import copy
import pickle

import pytest
import torch
from harness import DEVICE, DTYPES, KERNELS, close, equal, error, kernels_only, poisoned, randn
from hypothesis import given
from hypothesis import strategies as st

import rooftile
from rooftile.optim import AdamW

SHAPES = [(3, 64), (), (0,), (37,), (5, 7, 3), (8200,)]
FORMS = {
    "compensated": {},
    "stochastic": {"rounding": "stochastic"},
    "nearest": {"rounding": "nearest"},
    "compact": {"moment_bits": 8},
}


def weights(shapes=SHAPES, dtype=torch.float32):
    torch.manual_seed(0)
    return [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]


def copies(parameters, dtype=None):
    return [x.detach().to(dtype, copy=True).requires_grad_() for x in parameters]


def all_of(optimizer):
    return [x for group in optimizer.param_groups for x in group["params"]]


def train(optimizer, steps=3, first=0, clip=None, missing=(), after=lambda: None):
    """Each step's gradients are those of bf16 values, and depend only on its number."""
    for step in range(first, first + steps):
        torch.manual_seed(step)
        for number, x in enumerate(all_of(optimizer)):
            x.grad = None if (step, number) in missing else randn(*x.shape, dtype=torch.bfloat16).to(x.dtype)
        if clip is not None:
            optimizer.norm = torch.nn.utils.clip_grad_norm_(all_of(optimizer), clip)
        with poisoned():
            optimizer.step()
        after()
    return torch.cat([x.detach().flatten() for x in all_of(optimizer)])


def moves(optimizer, **how):
    before = torch.cat([x.detach().flatten().double() for x in all_of(optimizer)])
    return train(optimizer, **how).double() - before


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.0), (0.5, 0.99999)])
def test_fp32_equals_pytorch(betas, backend):
    options = {"lr": 0.1, "betas": betas, "eps": 1e-3, "weight_decay": 0.3}
    ours, exact = AdamW(weights(), **options), torch.optim.AdamW(copies(weights(), torch.float64), **options)
    assert error(moves(ours), moves(exact)) <= 1e-5
    for found, expected in zip(ours.state.values(), exact.state.values(), strict=True):
        assert found.keys() == expected.keys()
        assert all(error(found[name].cpu(), expected[name].cpu()) <= 1e-5 for name in found)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("form", FORMS)
def test_16_bits_are_as_near_as_pytorchs(dtype, form, backend):
    # In fp16, PyTorch's own second moments underflow beneath a smaller eps.
    start, options = weights(dtype=dtype), {"lr": 1e-3, "eps": 1e-3}
    exact = moves(torch.optim.AdamW(copies(start, torch.float64), **options))
    theirs = moves(torch.optim.AdamW(copies(start), **options))
    assert error(moves(AdamW(copies(start), **options, **FORMS[form])), exact) <= 2 * error(theirs, exact)


@given(st.lists(st.sampled_from([0, 1, 15, 16, 33, 1024, 1025, 8192, 8208]), min_size=1, max_size=5), st.integers(0, 3))
def test_any_sizes_at_any_addresses(sizes, offset):
    """The weights are views of one buffer, with a guard between each two."""
    buffer = randn(sum(sizes) + (offset + 16) * len(sizes) + 16)
    before, pieces = buffer.clone(), buffer[16:].split([x for size in sizes for x in (size, offset + 16)])
    ours = [x.requires_grad_() for x in map(torch.Tensor.detach, pieces[::2])]
    expected = moves(torch.optim.AdamW(copies(ours, torch.float64), 0.1), steps=2, clip=0.5)
    with rooftile.use_backend(KERNELS):
        assert error(moves(AdamW(ours, 0.1, max_grad_norm=0.5), steps=2), expected) <= 1e-5
    assert int((buffer == before).sum()) == len(buffer) - sum(sizes)


@pytest.mark.parametrize("form", FORMS)
def test_the_kernels_round_as_their_twin_does(form):
    found = []
    for name in KERNELS, "torch":
        with rooftile.use_backend(name):
            found.append(train(AdamW(weights(dtype=torch.bfloat16), 0.01, **FORMS[form])))
    assert (found[0] != found[1]).float().mean() < 0.01


@pytest.mark.parametrize(
    ("form", "expected"), [("compensated", 0.9), ("stochastic", 0.9), ("compact", 0.9), ("nearest", 1)]
)
@pytest.mark.parametrize("backend", [pytest.param(KERNELS, marks=pytest.mark.slow), "torch"], indirect=True)
def test_a_small_update_is_not_lost(form, expected, backend):
    weight = torch.ones(1024, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    optimizer, weight.grad = AdamW([weight], 1e-3, weight_decay=0, **FORMS[form]), torch.ones_like(weight)
    for _ in range(100):
        optimizer.step()
    close(weight.float().mean() if form == "stochastic" else weight, expected, rel=0, abs=2**-8)


@pytest.mark.parametrize("form", ["compensated", "compact"])
def test_a_long_run_follows_fp32(form):
    """Each element has gradients of its own scale, which shrink, and a drift that is small beside their noise."""

    def run(dtype, kind, **options):
        torch.manual_seed(0)
        start, scales, drift = randn(512, dtype=torch.bfloat16, scale=0.05), randn(512).exp(), randn(512, scale=0.2)
        optimizer = kind([weight := start.to(dtype, copy=True).requires_grad_()], 2e-5, **options)
        for step in range(1000):
            weight.grad = ((randn(512) + drift) * scales * 0.997**step).bfloat16().to(dtype)
            optimizer.step()
        return weight.detach().double() - start

    exact = run(torch.float32, torch.optim.AdamW)
    assert error(run(torch.bfloat16, torch.optim.AdamW), exact) > 0.5
    assert error(run(torch.bfloat16, AdamW, **FORMS[form]), exact) < 0.1


def test_the_compact_form_takes_under_8_bytes():
    train(optimizer := AdamW(weights([(64, 96), (1001,)], torch.bfloat16), moment_bits=8), steps=1)
    tensors = [y for x in all_of(optimizer) for y in (x, x.grad, *optimizer.state[x].values())]
    assert sum(x.nbytes for x in tensors) <= 7.3 * (64 * 96 + 1001)


def test_8_bit_moments_of_very_different_sizes_give_bounded_steps(backend):
    weight = torch.zeros(64, device=DEVICE, requires_grad=True)
    optimizer, weight.grad = AdamW([weight], 1.0, moment_bits=8), torch.logspace(-12, 3, 32, device=DEVICE).repeat(2)
    for _ in range(4):
        optimizer.step()
        weight.grad = torch.zeros_like(weight)
    assert weight.abs().max() < 4 * 4


def test_groups_schedulers_and_missing_gradients(backend):
    def run(kind, dtype, **how):
        a, b, c, d = copies(weights([(40,), (3, 16), (9,), (2,)]), dtype)
        optimizer = kind([{"params": [a, b]}, {"params": [c], "lr": 0.3, "betas": (0.5, 0.7)}], 0.1)
        optimizer.add_param_group({"params": [d], "weight_decay": 0.0})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3, 0.2], total_steps=8)
        return moves(optimizer, steps=5, missing={(0, 1), (2, 0), (3, 0), (3, 2)}, after=schedule.step, **how)

    assert error(run(AdamW, torch.float32), run(torch.optim.AdamW, torch.float64)) <= 1e-5


@pytest.mark.parametrize("limit", [0.5, 1e3, torch.inf])
def test_clipping(limit, backend):
    exact = torch.optim.AdamW(copies(weights(), torch.float64), 0.1, eps=0.01)
    ours = AdamW([{"params": [x]} for x in weights()], 0.1, eps=0.01, max_grad_norm=limit)
    assert error(moves(ours), moves(exact, clip=limit)) <= 1e-5
    close(ours.grad_norm, exact.norm)
    close(torch.nn.utils.get_total_norm([x.grad for x in all_of(ours)]), exact.norm)


def test_tensors_of_several_dtypes_and_layouts(backend):
    def mixed():
        a, b, c = weights([(6, 5), (4, 3, 2, 2), (7,)])
        return [
            a.detach().T.requires_grad_(),
            b.detach().to(memory_format=torch.channels_last).requires_grad_(),
            *copies([c], torch.float64),
        ]

    exact = torch.optim.AdamW(copies(mixed(), torch.float64), 0.1, eps=0.01)
    assert error(moves(AdamW(mixed(), 0.1, eps=0.01, max_grad_norm=1.0)), moves(exact, clip=1.0)) <= 1e-5


@kernels_only
def test_a_handful_of_launches_serve_any_number_of_tensors(backend, launches, profile):
    profile("generic", max_programs=7)
    start = weights([(16,)] * 40)
    expected = moves(torch.optim.AdamW(copies(start, torch.float64), 0.1), steps=1, clip=1.0)
    assert error(moves(AdamW([{"params": [x]} for x in start], 0.1, max_grad_norm=1.0), steps=1), expected) <= 1e-5
    assert [name for name, _, _ in launches] == ["_adamw_squares", "_adamw_count", "_adamw"]


@pytest.mark.parametrize("unscaled", [False, True])
@pytest.mark.parametrize("bits", [None, 8])
def test_an_overflow_moves_nothing(unscaled, bits, backend):
    scaler, (weight,) = torch.amp.GradScaler(DEVICE.type), weights([(40,)])
    ours, plain = (AdamW(x, 0.1, eps=0.01, max_grad_norm=1.0, moment_bits=bits) for x in ([weight], copies([weight])))
    for slope in randn(40), randn(40).index_fill(0, torch.tensor(3, device=DEVICE), torch.inf), randn(40):
        ours.zero_grad()
        scaler.scale(weight @ slope).backward()
        if unscaled:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        if slope.isfinite().all():
            all_of(plain)[0].grad = slope
            plain.step()
            close(ours.grad_norm, slope.norm())
        torch.testing.assert_close((weight, ours.state[weight]), (all_of(plain)[0], *plain.state.values()))


def test_a_closure_and_a_rate_in_a_tensor(backend):
    (weight,), rate = weights([(5,)]), torch.tensor(0.1, device=DEVICE)
    before, optimizer = weight.detach().clone(), AdamW([weight], rate, weight_decay=0)
    rate.fill_(0.25)
    assert optimizer.step(lambda: weight.sum().backward() or 7) == 7
    close(weight, before - 0.25, abs=1e-6)


def test_backward_notices_a_step_since_forward(backend):
    (weight,) = weights([(5,)])
    loss, weight.grad = (weight * weight).sum(), randn(5)
    AdamW([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_that_the_program_moves_is_followed(backend):
    ours, undisturbed = AdamW(weights()), AdamW(weights())

    def move():
        for x, state in ours.state.items():
            x.data = x.data.clone()
            state.update({name: y.clone() for name, y in state.items()})

    equal(train(ours, after=move), train(undisturbed))


@kernels_only
def test_state_that_no_longer_suits_is_not_written_through(backend):
    train(optimizer := AdamW(weights([(64,)])), steps=1)
    optimizer.state[all_of(optimizer)[0]]["exp_avg"] = randn(8)
    with pytest.raises(ValueError, match="no longer suits"):
        optimizer.step()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike(copied):
    train(optimizer := AdamW(weights(dtype=torch.bfloat16), max_grad_norm=1.0, moment_bits=8))
    equal(train(copied(optimizer), first=3), train(optimizer, first=3))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"rounding": "kahan"}, ValueError, "rounding must be one of"),
        ({"moment_bits": 4}, ValueError, "moment_bits must be one of"),
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm must be"),
        ({"max_grad_norm": "1"}, TypeError, "max_grad_norm must be"),
        ({"lr": -1.0}, ValueError, "learning rate"),
        ({"betas": (0.9, 1.0)}, ValueError, "beta"),
        ({"params": [{"params": [torch.ones(1)], "amsgrad": True}]}, ValueError, "amsgrad is not supported"),
        ({"params": [{"params": [torch.ones(1)], "moment_bits": 8}]}, ValueError, "whole optimiser's"),
        ({"params": [torch.ones(1, dtype=torch.complex64, requires_grad=True)]}, TypeError, "must be real"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        AdamW(**{"params": weights()} | options)


def test_a_sparse_gradient_moves_nothing():
    dense, sparse = start = weights([(4,), (4,)])
    dense.grad, sparse.grad = randn(4), randn(4).to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        AdamW(start).step()
    equal(start, weights([(4,), (4,)]))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_step_never_waits_and_can_be_captured(form):
    eager, captured = (AdamW(weights(dtype=torch.bfloat16), max_grad_norm=1.0, **FORMS[form]) for _ in range(2))
    for optimizer in eager, captured:
        train(optimizer, steps=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(3):
        for x, y in zip(all_of(eager), all_of(captured), strict=True):
            x.grad = y.grad.normal_().clone()
        torch.cuda.set_sync_debug_mode("error")
        try:
            eager.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph.replay()
    equal(all_of(captured), all_of(eager))


@pytest.mark.gpu
@pytest.mark.slow
def test_a_tensor_past_32_bits():
    weight = torch.ones(2**31 + 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    weight.grad[-64:] = 0.5
    (optimizer := AdamW([weight], 0.25, weight_decay=0, max_grad_norm=9.0, moment_bits=8)).step()
    close(optimizer.grad_norm, 4.0)
    assert (weight[:-64] == 1).all() and (weight[-64:] == 0.75).all()


@kernels_only
@pytest.mark.parametrize("bits", [None, 8])
def test_weights_with_their_channels_last(bits, backend, launches):
    (plain,) = weights([(4, 8, 2, 2)])
    last = plain.detach().to(memory_format=torch.channels_last).requires_grad_()
    slope = randn(4, 8, 2, 2)
    for x in last, plain:
        (x * slope).sum().backward()
        AdamW([x], 0.1, moment_bits=bits).step()
    close(last, plain, abs=1e-6)
    assert [name for name, _, _ in launches].count("_adamw") == (1 if bits else 2)
