"""The loss and its gradient equal those of TRL's own trainer."""

import itertools
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from harness import DEVICE, close, differentiate, error, randn, tensor, widened

import rooftile
from rooftile.ops.grpo import reference
from rooftile.ops.grpo.objective import LOSS_TYPES

pytest.importorskip("datasets", reason="TRL's trainer needs it")
from trl import GRPOTrainer

BETA, EPSILON, LONGEST = 0.1, 0.2, 7


def trl_loss(batch, metrics, loss_type, level, correct_kl, delta, vllm, input, linear_weight):
    log_p = (input @ linear_weight.T / 0.9).log_softmax(-1)
    chosen = log_p.gather(-1, batch["tokens"][..., None])[..., 0]
    trainer = SimpleNamespace(
        _get_per_token_logps_and_entropies=lambda *_, **__: (chosen, torch.zeros_like(chosen), None),
        get_gamma_weights=GRPOTrainer.get_gamma_weights,
        _metrics={"train": metrics},
        model=SimpleNamespace(training=True),
        accelerator=SimpleNamespace(num_processes=1, device=DEVICE, gather=lambda x: x, reduce=lambda x, **_: x),
        args=SimpleNamespace(
            use_bias_correction_kl=correct_kl,
            delta=delta,
            steps_per_generation=1,
            **{k: v for k, v in rooftile.grpo_loss.__kwdefaults__.items() if k.startswith(("sapo", "vespo"))},
        ),
        loss_type=loss_type,
        importance_sampling_level=level,
        beta=BETA,
        epsilon_low=EPSILON,
        epsilon_high=epsilon_high(loss_type),
        max_completion_length=LONGEST,
        use_vllm=vllm is not None,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode=f"{vllm}_mask",
        vllm_importance_sampling_clip_min=None,
        vllm_importance_sampling_clip_max=2.0,
        current_gradient_accumulation_steps=1,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
    )
    inputs = {
        "prompt_ids": batch["tokens"],
        "prompt_mask": batch["mask"],
        "completion_ids": batch["tokens"],
        "completion_mask": batch["mask"],
        "advantages": batch["advantages"],
        "old_per_token_logps": batch.get("old_logprobs"),
        "ref_per_token_logps": batch["ref_logprobs"],
        "sampling_per_token_logps": batch.get("old_logprobs", chosen.detach()) - drift(),
        "num_items_in_batch": batch["mask"].sum(),
    }
    return GRPOTrainer._compute_loss(trainer, None, inputs)


def epsilon_high(loss_type):
    return 1.25 if loss_type == "cispo" else 0.28


def drift():
    """The sampler's log-probabilities are this far below the old ones. A ratio above 2 is set to 0."""
    return tensor([[0.1, -0.3, 0.2], [0.8, -0.5, 0], [-0.2, 0.1, 9], [0.3, 0.3, 0.3], [0.9, 0, 0]], torch.float64)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.thin
def test_the_grid(backend, loss_type, level, pytestconfig):
    inputs = {"input": randn(5, 3, 8), "linear_weight": randn(11, 8, scale=0.5)}
    tokens, mask = (
        torch.randint(11, (5, 3), device=DEVICE),
        tensor([[1, 1, 1], [1, 1, 1], [1, 1, 0], [0, 0, 0], [1, 0, 0]]),
    )
    now = (inputs["input"] @ inputs["linear_weight"].T / 0.9).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    # For either sign of advantage, ratios fall below, within and above the clip's range, and above delta.
    shift = tensor([[0.9, 0.05, -0.4], [0.8, 0.3, 0.1], [-0.6, 0.05, 3], [1, 1, 1], [0.3, 0, 0]])
    # The negative advantages are small, so that the loss does not cancel.
    batch = {"tokens": tokens, "mask": mask, "advantages": tensor([2.7, -0.1, -0.05, 1, 1.9])}
    batch |= {"old_logprobs": now - shift, "ref_logprobs": now + randn(5, 3, scale=0.5)}
    on_policy = {name: x for name, x in batch.items() if name != "old_logprobs"}
    grid = [(batch, *point) for point in itertools.product([True, False], [None, 1.4], [None, "token", "sequence"])]
    if backend != "torch" and pytestconfig.getoption("--quick"):
        # These three points still hold each value.
        grid = grid[::5]

    for given, correct_kl, delta, vllm in [*grid, (on_policy, True, None, "token")]:
        metrics = defaultdict(list)
        theirs = partial(trl_loss, widened(given), metrics, loss_type, level, correct_kl, delta, vllm)
        expected, upstream = differentiate(theirs, widened(inputs))
        ratio = (drift() * mask).exp() if vllm == "token" else (drift() * mask).sum(1, keepdim=True).exp()
        ratio = ratio.where(ratio <= 2, 0).float()
        options = given | {
            "loss_type": loss_type,
            "importance_sampling_level": level,
            "temperature": 0.9,
            "beta": BETA,
            "epsilon_high": epsilon_high(loss_type),
            "delta": delta,
            "use_bias_correction_kl": correct_kl,
            "vllm_is_ratio": vllm and (ratio.expand(5, 3) if loss_type == "vespo" else ratio),
            "max_completion_length": LONGEST,
        }

        def plain(input, linear_weight, options=options):
            return rooftile.grpo_loss(input @ linear_weight.T, **options)

        fused = partial(rooftile.linear_grpo_loss, max_workspace_bytes=4 * 64 * 4, **options)
        for function in plain, fused, partial(reference.linear_grpo_loss, **options):
            found, _ = differentiate(function, inputs, [upstream[0], *[tensor(0.0)] * 4])
            for name in expected:
                assert error(found[name], expected[name]) < 1e-5, (name, correct_kl, delta, vllm)
            close(found["output 3"], metrics["kl"][0])
            if level == "token":
                close(found["output 4"], (metrics["clip_ratio/region_mean"] + metrics["cispo_clip_ratio"] + [0])[0])
