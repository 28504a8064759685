"""Saving AdamW's state, and loading it."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from harness import DEVICE, close, equal, error
from ranks import mesh
from test_adamw import FORMS, all_of, copies, moves, train, weights
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate

from rooftile.optim import AdamW

VERSION_1 = Path(__file__).parents[1] / "data" / "adamw-1.pt"


def stored(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_repeats_the_run_to_the_bit(form, dtype, backend):
    first = AdamW(weights([(3, 64), (37,)], dtype), 0.01, max_grad_norm=1.0, **FORMS[form])
    train(first, steps=2)
    (resumed := AdamW(copies(all_of(first)), max_grad_norm=1.0, **FORMS[form])).load_state_dict(stored(first))
    equal(train(resumed, steps=2, first=2), train(first, steps=2, first=2))


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
def test_each_of_ours_and_pytorchs_loads_the_others(kinds, fused, backend):
    train(first := kinds[0](weights(), 0.1, fused=fused))
    (second := kinds[1](copies(all_of(first)))).load_state_dict(stored(first))
    assert stored(second)["param_groups"] == stored(first)["param_groups"]
    assert error(moves(second, first=3), moves(first, first=3)) <= 1e-5


@pytest.mark.parametrize(
    ("saved", "loading"), [("nearest", "compact"), ("compact", "nearest"), ("compensated", "compact")]
)
def test_one_form_loads_another(saved, loading):
    train(first := AdamW(weights(dtype=torch.bfloat16), 0.5, **FORMS[saved]))
    (second := AdamW(copies(all_of(first)), **FORMS[loading])).load_state_dict(stored(first))
    assert error(moves(second, first=3, steps=1), moves(first, first=3, steps=1)) < 0.05


def test_pytorch_does_not_take_codes_for_moments():
    train(ours := AdamW(weights(), moment_bits=8))
    (theirs := torch.optim.AdamW(weights())).load_state_dict(stored(ours))
    with pytest.raises(KeyError, match="exp_avg"):
        train(theirs)


@pytest.mark.parametrize("form", ["compensated", "compact"])
def test_the_first_version_opens(form):
    """The file has weights and a state, and the weights that one more step gave."""
    file = torch.load(VERSION_1, map_location=DEVICE, weights_only=True)
    optimizer = AdamW(parameters := copies(file[form]["weights"]), **FORMS[form])
    optimizer.load_state_dict(file[form]["state"])
    equal(stored(optimizer)["state"], file[form]["state"]["state"], check_device=False)
    for x, grad in zip(parameters, file["next gradients"], strict=True):
        x.grad = grad
    optimizer.step()
    torch.testing.assert_close(parameters, file[form]["next weights"])


def test_the_programs_hooks_see_and_change_the_state():
    train(first := AdamW(weights([(4,), (4,)])))
    second, seen = AdamW(weights([(4,), (4,)])), []
    second.register_load_state_dict_pre_hook(lambda _, x: x | {"state": {0: x["state"][1], 1: x["state"][0]}})
    second.register_load_state_dict_post_hook(lambda x: seen.append(len(x.state)))
    second.load_state_dict(stored(first))
    equal(stored(second)["state"][0], stored(first)["state"][1])
    assert seen == [2]


def _set(name, value):
    return lambda state: state["state"][3].update({name: value})


FAULTS = {
    "has version 2": _set("version", torch.tensor(2)),
    r"must have shape \(37,\), got \(36,\)": _set("compensation", torch.zeros(36)),
    r"exp_avg_scales of parameter 3 must have shape \(2,\)": _set("exp_avg_scales", torch.zeros(1)),
    "must have compensation": lambda state: state["state"][3].pop("exp_avg_sq_codes"),
    "must have .* got .*momentum_buffer": _set("momentum_buffer", torch.zeros(37)),
    "groups of": lambda state: state["param_groups"][0]["params"].pop(),
    "amsgrad": lambda state: state["param_groups"][0].update(amsgrad=True),
    "not an AdamW's": lambda state: state["param_groups"][0].pop("betas"),
    "must have state and": lambda state: state.pop("state"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_state_that_does_not_suit_changes_nothing(fault):
    train(other := AdamW(weights(dtype=torch.bfloat16), 0.5, moment_bits=8), steps=2)
    train(optimizer := AdamW(weights(dtype=torch.bfloat16), moment_bits=8), steps=1)
    before, state = stored(optimizer), stored(other)
    FAULTS[fault](state)
    with pytest.raises(ValueError, match=fault):
        optimizer.load_state_dict(state)
    equal(stored(optimizer)["state"], before["state"])
    assert stored(optimizer)["param_groups"] == before["param_groups"]


def network(dtype):
    """Neither two nor three ranks divide its rows evenly, and its last bias leaves a rank nothing."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 7), torch.nn.Linear(7, 1)).to(DEVICE, dtype)


def steps(model, optimizer, numbers):
    for number in numbers:
        torch.manual_seed(number)
        model(torch.randn(4, 64, device=DEVICE).to(next(model.parameters()).dtype)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([_whole(x.detach()).flatten() for x in model.parameters()])


def _whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def sharded_equals_whole():
    whole, sharded = network(torch.float32), fully_shard(network(torch.float32), mesh=mesh())
    theirs, ours = (AdamW(x.parameters(), 0.1, eps=0.01, max_grad_norm=0.5) for x in (whole, sharded))
    close(steps(sharded, ours, range(3)), steps(whole, theirs, range(3)), abs=1e-6)
    close(ours.grad_norm, theirs.grad_norm)


def sharded_resumes(folder, form):
    def built():
        model = fully_shard(network(torch.bfloat16), mesh=mesh())
        return model, AdamW(model.parameters(), 0.01, max_grad_norm=0.5, **FORMS[form])

    first, second = built(), built()
    steps(*first, range(2))
    checkpoint.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    checkpoint.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    equal(steps(*second, range(2, 5)), steps(*first, range(2, 5)))


def replicas_agree():
    model = torch.nn.parallel.DistributedDataParallel(network(torch.bfloat16), gradient_as_bucket_view=True)
    start = copy.deepcopy(model.module[0].weight.detach())
    optimizer, rank = AdamW(model.parameters(), 1e-4, rounding="stochastic", moment_bits=8), dist.get_rank()
    found = steps(model, optimizer, range(10 * rank, 10 * rank + 3)).float().cpu()
    dist.broadcast(first := found.clone(), 0)
    equal(found, first)
    assert (model.module[0].weight != start).any()


def partial_gradients_are_summed():
    whole = weights([(40,)] * 6)
    replicated = [DTensor.from_local(x.detach().clone(), mesh(), [Replicate()]).requires_grad_() for x in whole]
    for x, y in zip(whole, replicated, strict=True):
        shares = torch.randn(mesh().size(), 40, device=DEVICE)
        x.grad, y.grad = shares.sum(0), DTensor.from_local(shares[dist.get_rank()], mesh(), [Partial()])
    for each in whole, replicated:
        AdamW(each, 0.1, eps=0.1, max_grad_norm=1.0).step()
    torch.testing.assert_close([x.to_local() for x in replicated], whole)


def zero_equals_whole():
    whole, shared = network(torch.bfloat16), network(torch.bfloat16)
    optimizer = ZeroRedundancyOptimizer(shared.parameters(), AdamW, lr=0.1, rounding="nearest")
    equal(
        steps(shared, optimizer, range(2)), steps(whole, AdamW(whole.parameters(), 0.1, rounding="nearest"), range(2))
    )


@pytest.mark.gpu
def test_fsdp2_on_one_rank_of_nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        sharded_equals_whole()
        sharded_resumes(tmp_path / "checkpoint", "compact")
    finally:
        mesh.cache_clear()
        dist.destroy_process_group()


needs_a_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="gloo cannot gather or scatter a GPU's tensors")


@pytest.mark.xdist_group("ranks")
class TestSeveralRanks:
    @needs_a_cpu
    def test_fsdp2_gives_the_single_processs_steps(self, ranks):
        ranks.run(sharded_equals_whole)

    @needs_a_cpu
    @pytest.mark.parametrize("form", ["stochastic", "compact"])
    def test_a_distributed_checkpoint_resumes_to_the_bit(self, ranks, form, tmp_path):
        ranks.run(sharded_resumes, tmp_path, form)

    def test_ddps_ranks_round_alike(self, ranks):
        ranks.run(replicas_agree)

    def test_gradients_that_are_partial_sums(self, ranks):
        ranks.run(partial_gradients_are_summed)

    def test_inside_zeros_wrapper(self, ranks):
        ranks.run(zero_equals_whole)
