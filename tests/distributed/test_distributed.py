"""Sharded ops against unsharded ones. A test's name without `test_` is what each rank runs."""

from functools import partial

import pytest
import specs
import torch
import torch.distributed as dist
from harness import DEVICE, check, close, differentiate, error, leaves, poisoned, randn, tensor, widened
from ranks import collectives, mesh
from specs import SPECS
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

import rooftile

pytestmark = pytest.mark.xdist_group("ranks")
LOSSES = [name for name in SPECS if any(part in name for part in ("cross_entropy", "logprobs", "grpo"))]
EVERYTHING = {"label_smoothing": 0.2, "softcap": 4.0, "logit_scale": 1.5, "z_loss": 0.01}


def spread(x, placement):
    return distribute_tensor(x.detach(), mesh(), [placement], src_data_rank=None).requires_grad_(x.requires_grad)


def class_dims(inputs):
    """Find the inputs that have a dimension of classes."""
    dims = {"linear_weight": 0, "linear_bias": 0} if "linear_weight" in inputs else {"input": -1, "logits": -1}
    dims |= {"student_logits": -1, "teacher_logits": -1, "student_weight": 0, "teacher_weight": 0}
    return {name: dim % inputs[name].dim() for name, dim in (dims | {"weight": 0}).items() if name in inputs}


class Cut(torch.autograd.Function):
    """Takes this rank's part. Backward joins the gradients, so `check` sees a function of whole tensors."""

    @staticmethod
    def forward(ctx, x, dim, start, stop):
        ctx.place = x.shape, dim, start, stop - start
        return x.narrow(dim, start, stop - start).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx, grad):
        whole = grad.new_zeros(ctx.place[0])
        whole.narrow(*ctx.place[1:]).copy_(grad)
        dist.all_reduce(whole)
        return whole, None, None, None


def sharded(function, bounds):
    start, stop = bounds[dist.get_rank() :][:2]

    def run(**inputs):
        local = {name: Cut.apply(inputs[name], dim, start, stop) for name, dim in class_dims(inputs).items()}
        return function(**inputs | local, process_group=dist.group.WORLD, vocab_start=start)

    return run


def uneven(classes):
    return [0, *[37, classes - 200][: dist.get_world_size() - 1], classes]


def local_shards(name, dtype, frozen=()):
    op = SPECS[name]
    check(sharded(op.function, uneven(333)), op.reference, op.inputs((2, 5), 333, dtype), frozen)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.thin
def test_local_shards(name, dtype, ranks, backend):
    ranks.run(local_shards, name, dtype, backend=backend)


@pytest.mark.parametrize("name", [name for name in LOSSES if "linear" in name])
@pytest.mark.parametrize("frozen", ["input", "linear_weight"])
def test_frozen_operands(name, frozen, ranks):
    ranks.run(local_shards, name, torch.float32, [frozen])


def adapter_on_the_head():
    def on_merged_weight(linear_weight, lora_a, lora_b, **inputs):
        return op.reference(linear_weight=linear_weight + 2 * lora_b @ lora_a, **inputs)

    def on_shard(lora_a, lora_b, **inputs):
        lora = lora_a, Cut.apply(lora_b, 0, *uneven(333)[dist.get_rank() :][:2]), 2
        return sharded(partial(op.function, lora=lora), uneven(333))(**inputs)

    op, adapter = SPECS["linear_cross_entropy"], {"lora_a": randn(4, 40, scale=0.1), "lora_b": randn(333, 4, scale=0.3)}
    check(on_shard, on_merged_weight, op.inputs((2, 5), 333, torch.float32) | adapter, ["linear_weight"])


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_an_adapter_on_the_head(ranks):
    ranks.run(adapter_on_the_head)


def options(name, reduction, empty):
    op, bounds = SPECS[name], [0, 0, 30, 101][-dist.get_world_size() - 1 :] if empty else uneven(333)
    bounds[0], bounds[1] = 0, bounds[1] * (not empty)
    inputs = op.inputs((2, 5), bounds[-1], torch.float32) | {"weight": randn(bounds[-1]).abs()}
    # The ignored label is one of the first rank's classes.
    inputs["target"] = inputs["target"].where(inputs["target"] >= 0, 2)
    settings = EVERYTHING | {"reduction": reduction, "ignore_index": 2}
    # Each rank then has its own count of chunks.
    room = {"max_workspace_bytes": 2048, "skip_ignored": reduction == "mean"} if "linear" in name else {}
    function = partial(op.function, **settings, **room)
    check(sharded(function, bounds), partial(op.reference, **settings), inputs, ["weight"])
    found, expected = (
        sharded(partial(function, return_stats=True), bounds)(**inputs),
        function(**inputs, return_stats=True),
    )
    torch.testing.assert_close(tree_leaves(found), tree_leaves(expected))


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
@pytest.mark.parametrize(("reduction", "empty"), [("mean", False), ("none", False), ("mean", True)])
def test_options(name, reduction, empty, ranks, backend):
    ranks.run(options, name, reduction, empty, backend=backend)


def divergences(name, beta, empty):
    op, bounds = SPECS[name], [0, 0, 30, 333][-dist.get_world_size() - 1 :] if empty else uneven(333)
    bounds[0], bounds[1] = 0, bounds[1] * (not empty)
    inputs = op.inputs((2, 5), 333, torch.float32) | {"labels": specs.labels((2, 5), 333)}
    settings = {"beta": beta, "temperature": 1.7, "student_softcap": 4.0, "return_entropy": True}
    # Left to itself, each rank would cut its own count of chunks.
    room = {"max_workspace_bytes": 8192} if "linear" in name else {}
    check(sharded(partial(op.function, **settings, **room), bounds), partial(op.reference, **settings), inputs)


@pytest.mark.parametrize("name", ["divergence", "linear_divergence"])
@pytest.mark.parametrize(("beta", "empty"), [(0.0, False), (0.4, False), (1.0, True)])
@pytest.mark.thin
def test_divergences(name, beta, empty, ranks, backend):
    ranks.run(divergences, name, beta, empty, backend=backend)


def divergence_of_dtensors(name):
    op, inputs = SPECS[name], leaves(SPECS[name].inputs((2, 5), 101, torch.float32))
    expected, upstream = differentiate(op.reference, widened(inputs))
    dims = class_dims(inputs)
    spread_out = {k: spread(x, Shard(dims[k]) if k in dims else Replicate()) for k, x in inputs.items()}
    (loss := op.function(**spread_out)).backward(spread(upstream[0].float(), Replicate()))
    assert error(loss.to_local(), expected["output 0"]) < 1e-5
    for key, x in spread_out.items():
        # gloo cannot gather a GPU's tensors into one, so each rank checks its own part.
        if x.requires_grad:
            assert x.grad.placements == x.placements
            assert error(x.grad.to_local(), spread(expected[f"d {key}"], *x.placements).to_local()) < 1e-5
    teacher = next(key for key in dims if key.startswith("teacher"))
    with pytest.raises(ValueError, match="need one vocabulary"):
        op.function(**spread_out | {teacher: spread(inputs[teacher], Replicate())})


@pytest.mark.parametrize("name", ["divergence", "linear_divergence"])
def test_divergence_of_dtensors(name, ranks):
    ranks.run(divergence_of_dtensors, name)


def logged_figures(name):
    op, wanted = SPECS[name], {"return_mean_logits": True, "return_log_sum_sq_probs": True}
    inputs = op.inputs((2, 5), 333, torch.float32)
    check(sharded(partial(op.function, **wanted), uneven(333)), partial(op.reference, **wanted), inputs)


@pytest.mark.parametrize("name", ["token_logprobs", "linear_token_logprobs"])
def test_logged_figures(name, ranks):
    ranks.run(logged_figures, name)


def edge_cases():
    size = dist.get_world_size()
    loss = sharded(rooftile.cross_entropy, range(0, 4 * size + 1, 4))
    x = torch.full((1, 4 * size), -torch.inf, device=DEVICE)
    x[0, 5] = 3
    results, _ = differentiate(loss, {"input": x, "target": tensor([5])})
    close(torch.cat([r.flatten() for r in results.values()]), 0)
    entropy = sharded(partial(rooftile.token_logprobs, return_entropy=True), range(0, 4 * size + 1, 4))
    close(entropy(logits=x, tokens=tensor([5])).entropy, 0)

    group = {"process_group": dist.group.WORLD}
    zeros = torch.zeros(2, 4, device=DEVICE)
    assert rooftile.cross_entropy(zeros, tensor([0, 5]), return_stats=True, **group).predictions.tolist() == [0, 0]
    inputs = {"input": zeros, "linear_weight": randn(3, 4), "target": tensor([-100, -100])}
    for result in differentiate(partial(rooftile.linear_cross_entropy, **group), inputs)[0].values():
        close(result, 0)
    x = randn(3, 4 * size).requires_grad_()
    for overwrite in False, True:
        function = sharded(partial(rooftile.cross_entropy, overwrite_input=overwrite), range(0, 4 * size + 1, 4))
        check(function, SPECS["cross_entropy"].reference, {"input": x, "target": tensor([0, 5, -100])})
    # On a GPU these checks are asserts, which end the process.
    if DEVICE.type == "cpu":
        with pytest.raises(IndexError, match="target must be in"):
            rooftile.cross_entropy(zeros, tensor([0, 4 * size]), **group)
        with pytest.raises(ValueError, match="uneven shards need vocab_start"):
            rooftile.cross_entropy(randn(2, 4 + dist.get_rank()), tensor([0, 1]), **group)


def test_edge_cases(ranks, backend):
    ranks.run(edge_cases, backend=backend)


def as_dtensors(name):
    op = SPECS[name]
    inputs = leaves(op.inputs((2, 5), 101, torch.float32))
    expected, upstream = differentiate(op.reference, widened(inputs))
    dims = class_dims(inputs)
    spread_out = {k: spread(x, Shard(dims[k]) if k in dims else Replicate()) for k, x in inputs.items()}
    with poisoned(), collectives() as seen:
        outputs = tree_leaves(op.function(**spread_out))
        pairs = [(y, spread(g.float(), Replicate())) for y, g in zip(outputs, upstream, strict=True) if y.requires_grad]
        torch.autograd.backward(*zip(*pairs, strict=True))
    # A rank sends a row about its shard, then four numbers and the entropy for each row that is not ignored.
    labels = inputs.get("target", inputs.get("tokens"))
    rows = int((labels != -100).sum()) if "linear" in name else labels.numel()
    statistics = "all_gather", 4 * (4 + op.function.keywords.get("return_entropy", 0)) * (1 + rows)
    assert seen == [statistics, *[("all_reduce", inputs[k].nbytes) for k in ["input"] if "linear" in name]], seen
    for number, y in enumerate(outputs):
        assert y.placements == (Replicate(),)
        assert error(y.to_local(), expected[f"output {number}"]) < 1e-5
    for key, x in spread_out.items():
        if x.requires_grad:
            assert x.grad.placements == x.placements
            assert error(x.grad.to_local(), spread(expected[f"d {key}"], x.placements[0]).to_local()) < 1e-5


@pytest.mark.parametrize("name", LOSSES)
def test_as_dtensors(name, ranks):
    ranks.run(as_dtensors, name)


def one_rank_makes_no_collective():
    own = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    op, inputs = SPECS["linear_cross_entropy"], specs.head((5,), 50, torch.float32)
    expected, upstream = differentiate(op.function, inputs)
    with collectives() as seen:
        found, _ = differentiate(partial(op.function, process_group=own), inputs, upstream)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not seen, seen


def test_one_rank_makes_no_collective(ranks):
    ranks.run(one_rank_makes_no_collective)


def compiled(name):
    op, group = SPECS[name], dist.group.WORLD
    whole = torch.compile(
        lambda **kw: op.function(**kw | {"process_group": group}), fullgraph=True, backend="aot_eager"
    )
    check(
        sharded(lambda process_group, **kw: whole(**kw), uneven(333)),
        op.reference,
        op.inputs((2, 5), 333, torch.float32),
    )


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy", "linear_grpo_loss"])
@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.slow
def test_compiled(name, ranks):
    ranks.run(compiled, name)


def a_dtensor_is_not_overwritten():
    """The op that made these logits has saved them, and would not notice a write to their local tensor."""
    inputs = specs.logits((4,), 101, torch.float32)
    x, target = leaves(inputs).values()
    SPECS["cross_entropy"].reference(x.exp(), target).backward()
    source = spread(x, Shard(1))
    rooftile.cross_entropy(source.exp(), target, overwrite_input=True).backward()
    logprobs = rooftile.token_logprobs(source.exp(), target, overwrite_input=True).logprobs
    (logprobs.sum() / -int((target >= 0).sum())).backward()
    assert error(source.grad.to_local(), spread(2 * x.grad, Shard(1)).to_local().double()) < 1e-5


def test_a_dtensor_is_not_overwritten(ranks):
    ranks.run(a_dtensor_is_not_overwritten)


def row_ops(name, dim):
    op = SPECS[name]
    inputs = leaves(op.inputs((4, 2), 40, torch.float32))
    if name == "rope":
        inputs["k"] = leaves({"k": randn(4, 6, 2, 40)})["k"]
    expected, upstream = differentiate(op.reference, widened(inputs))
    rank = next(iter(inputs.values())).dim()
    spread_out = {k: spread(x.contiguous(), Shard(dim) if x.dim() == rank else Replicate()) for k, x in inputs.items()}
    with poisoned(), collectives() as seen:
        outputs = tree_leaves(op.function(**spread_out))
        torch.autograd.backward(outputs, [spread(g.float(), Shard(dim)) for g in upstream])
    assert not seen, seen
    found = {f"output {number}": y.detach() for number, y in enumerate(outputs)}
    for key, y in (found | {f"d {k}": x.grad for k, x in spread_out.items() if x.requires_grad}).items():
        assert y.placements == (Shard(dim) if y.dim() == rank else Partial(),), key
        local = y.to_local().clone()
        if y.dim() < rank:
            dist.all_reduce(local)
        assert error(local, spread(expected[key], Shard(dim) if y.dim() == rank else Replicate()).to_local()) < 1e-5, (
            key
        )


@pytest.mark.parametrize(
    ("name", "dim"),
    [
        *(
            (name, dim)
            for name in ("rms_norm", "add_rms_norm", "poly_norm", "softmax", "log_softmax")
            for dim in (0, 1)
        ),
        *((name, dim) for name in ("dyt", "swiglu", "geglu") for dim in (1, 2)),
        *(("rope", dim) for dim in (0, 1, 2)),
        ("softmax-middle", 3),
    ],
)
def test_row_ops(name, dim, ranks):
    """With three ranks, one has no part of a dimension of 2."""
    ranks.run(row_ops, name, dim)


def a_plain_parameter_gets_its_whole_gradient():
    x, weight = randn(6, 8), randn(8).requires_grad_()
    rooftile.rms_norm(spread(x, Shard(0)), weight).to_local().sum().backward()
    close(weight.grad, rooftile.rms_norm(x).sum(0))


def test_a_plain_parameter_gets_its_whole_gradient(ranks):
    ranks.run(a_plain_parameter_gets_its_whole_gradient)


def refusals():
    x, w, y = randn(6, 12), randn(9, 12), torch.arange(6, device=DEVICE)
    rows, columns, whole, head = spread(x, Shard(0)), spread(x, Shard(1)), spread(x, Replicate()), spread(w, Shard(0))
    partial_sums = DTensor.from_local(x, mesh(), [Partial()])
    cases = [
        ("input must be sharded on its classes alone", lambda: rooftile.cross_entropy(rows, y)),
        ("only Shard and Replicate", lambda: rooftile.token_logprobs(partial_sums, y)),
        ("target must be replicated", lambda: rooftile.cross_entropy(columns, spread(y, Shard(0)))),
        ("must be None when input is a DTensor", lambda: rooftile.cross_entropy(columns, y, vocab_start=0)),
        ("both be DTensors, or neither. Under FSDP", lambda: rooftile.linear_cross_entropy(x, head, y)),
        ("input must be replicated", lambda: rooftile.linear_cross_entropy(rows, head, y)),
        ("linear_weight must be sharded on its classes", lambda: rooftile.linear_cross_entropy(whole, columns, y)),
        ("not on dimension -1", lambda: rooftile.rms_norm(columns)),
        ("not on dimension 0", lambda: rooftile.softmax(rows, 0)),
        ("only Shard and Replicate", lambda: rooftile.swiglu(partial_sums, partial_sums)),
        ("up must be a DTensor with gate's mesh", lambda: rooftile.swiglu(rows, columns)),
        ("up must match gate's shape", lambda: rooftile.geglu(rows, spread(x[:5], Shard(0)))),
        ("weight must be replicated", lambda: rooftile.rms_norm(rows, spread(x[0], Shard(0)))),
        ("input must be a DTensor when", lambda: rooftile.rms_norm(x, spread(x[0], Shard(0)))),
        ("p must be a plain tensor", lambda: rooftile.tvd(rows, rows)),
        ("input must be a plain tensor", lambda: rooftile.amax(rows)),
    ]
    with collectives() as seen, pytest.MonkeyPatch.context() as patch:
        patch.setattr("rooftile.runtime.launch.Launcher.launch", None)
        for message, call in cases:
            with pytest.raises((TypeError, ValueError), match=message):
                call()
    assert not seen, seen


def test_refusals(ranks):
    ranks.run(refusals)
