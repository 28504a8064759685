"""Models that were loaded with FlashAttention. transformers' own code runs, around kernels in plain PyTorch."""

import any_model
import pytest
import torch
import transformers
from harness import DEVICE, equal, tensor
from models import CLASSES, ran, same, tiny
from trainers import MERGED, merges, plans_of, trl_trainer
from transformers import modeling_flash_attention_utils as utils

import rooftile

pytest_plugins = ["patch_fixtures"]
pytestmark = [pytest.mark.filterwarnings("ignore:rooftile"), pytest.mark.usefixtures("too_large_for_graphs", "calls")]


@pytest.fixture
def calls(monkeypatch):
    """Stand in for the package, and list the calls of its kernels."""
    seen = []

    def whole(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        seen.append(q.shape)
        q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
        scores, places = q @ k.mT * softmax_scale, torch.arange(q.shape[2], device=q.device)
        scores, back = softcap * (scores / softcap).tanh() if softcap else scores, places[:, None] - places
        hidden = (back < 0) & causal | (back > window_size[0]) & (window_size[0] >= 0)
        return (scores.masked_fill(hidden, -torch.inf).softmax(3) @ v).transpose(1, 2)

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
        softcap=0.0,
    ):  # fmt: skip
        parts = zip(*(x[None].split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v)), strict=True)
        return torch.cat([whole(*x, dropout_p, softmax_scale, causal, window_size, softcap)[0] for x in parts])

    monkeypatch.setattr(
        utils, "_lazy_imports", lambda *_, **__: (whole, varlen, None, utils._pad_input, utils._unpad_input)
    )
    monkeypatch.setattr(utils, "_loaded_implementation", None)
    return seen


def flashed(family="Llama", **options):
    model = tiny(family, **options)
    model.config._attn_implementation = "flash_attention_2"
    return model


def batch(mask=None, positions=None, labelled_padding=False):
    shape = tensor(mask or positions or [[0] * 8] * 2).shape
    ids = torch.randint(3, CLASSES, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    if mask is not None:
        inputs |= {
            "attention_mask": tensor(mask),
            "labels": ids if labelled_padding else ids.where(tensor(mask) > 0, -100),
        }
    return inputs | ({} if positions is None else {"position_ids": tensor(positions)})


def flattened(with_positions):
    rows = [{"input_ids": [3, 4, 5]}, {"input_ids": [6, 7, 8, 9, 10]}]
    found = transformers.DataCollatorWithFlattening(return_position_ids=with_positions, return_flash_attn_kwargs=True)(
        rows
    )
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in found.items()} | {"use_cache": False}


def results(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**inputs)
    (loss := output.loss + (output.logits.sin().mean() if inputs.get("skip_logits") is False else 0)).backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}


def compare(model, inputs, calls):
    """Return the report, and whether FlashAttention still ran."""
    expected = results(model, inputs)
    assert calls
    report, _ = rooftile.patch(model), calls.clear()
    same(results(model, inputs), expected)
    return report, bool(calls)


PADDED = [[1] * 8, [1] * 3 + [0] * 5, [0] * 3 + [1] * 5]
PACKED = [[0, 1, 2, 0, 1, 2, 3, 4]]
OURS = {
    "plain": batch,
    "padded": lambda: batch(PADDED),
    "packed": lambda: batch(positions=PACKED),
    "packed, with offsets": lambda: flattened(True),
}
THEIRS = {
    "logits that are read": lambda: batch(PADDED) | {"skip_logits": False},
    "labels on the padding": lambda: batch(PADDED, labelled_padding=True),
    "holes under a window": lambda: batch([[1, 1, 0, 0, 1, 1, 1, 0], [1] * 8]),
    "documents under a mask of ones": lambda: batch([[1] * 8], PACKED),
    "documents in two rows": lambda: batch(positions=PACKED * 2),
    "positions that jump": lambda: batch(positions=[[0, 1, 2, 5, 6, 0, 1, 2]]),
    "offsets alone": lambda: flattened(False),
}


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Gemma2"])
def test_our_attention_takes_its_place(family, kind, calls):
    options = {} if family == "Llama" else {"sliding_window": 3}
    model = flashed(family, **options | ({"attn_logit_softcapping": 0.5} if family == "Gemma2" else {}))
    report, theirs_ran = compare(model, OURS[kind](), calls)
    assert not theirs_ran and ran(report, ["unpad"])["unpad"] == (kind == "padded")


@pytest.mark.parametrize("kind", THEIRS)
def test_it_runs_itself_where_it_does_not_follow_the_mask(kind, calls):
    report, theirs_ran = compare(flashed("Mistral", sliding_window=3), THEIRS[kind](), calls)
    assert theirs_ran and "because FlashAttention" in str(report)


def test_a_window_that_it_is_not_given(calls):
    model = flashed("Gemma2", sliding_window=3)
    model.model.layers[0].self_attn.sliding_window = None
    report, theirs_ran = compare(model, batch(PADDED), calls)
    assert theirs_ran and "another window" in str(report) and report.work.tokens_computed < 24


def test_it_gets_the_documents_of_rows_that_share_a_prefix(calls):
    model, inputs = flashed("Gemma2", sliding_window=3), batch(positions=[[*range(24), *range(24)]])
    model.model.layers[0].self_attn.sliding_window, inputs["input_ids"][0, 24:44] = None, inputs["input_ids"][0, :20]
    assert compare(model, inputs, calls)[0].work.tokens_computed == 28


def test_the_likeliest_tokens_are_those_of_generate():
    ids = batch()["input_ids"]
    expected = tiny("Mistral", sliding_window=3).eval().generate(ids, max_new_tokens=6, eos_token_id=None)[:, 8:]
    rooftile.patch(model := flashed("Mistral", sliding_window=3))
    equal(rooftile.sample(model, ids, max_new_tokens=6, top_k=1, eos_token_id=[]).tokens, expected)


@pytest.mark.usefixtures("fresh_accelerate", "trl_restored")
@pytest.mark.parametrize("padding_free", [False, True])
def test_under_the_callback(padding_free, tmp_path):
    settings = {"padding_free": padding_free, "max_length": None}
    plans = plans_of(lambda: trl_trainer("SFT", tmp_path, model=flashed(vocab_size=384), **settings))
    assert "only in a batch of one row" in plans[0] if padding_free else merges(plans) == MERGED


def test_a_decoder_that_would_slice_any_other_mask(calls):
    sizes = {"hidden_size_per_layer_input": 0, "global_head_dim": 16, "sliding_window": 3, "num_kv_shared_layers": 2}
    model = flashed("Gemma4Text", num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, **sizes)
    inputs = {name: x for name, x in batch(PADDED).items() if name != "labels"}
    expected = model(**inputs).logits
    rooftile.patch(model)
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the model is built on the CPU")
def test_an_images_mask_is_refused_or_dropped_as_it_is_unpatched():
    def outcome():
        try:
            return pytest.approx(model(**inputs).loss.item(), rel=1e-5)
        except ValueError as error:
            return str(error)[:40]

    inputs = any_model.image_batch(model := any_model.tiny("gemma3"))
    model.config.text_config._attn_implementation = "flash_attention_2"
    expected = outcome()
    rooftile.patch(model)
    assert getattr(found := outcome(), "expected", found) == expected
