"""Models that are given images, against the unpatched ones."""

from functools import partial

import any_model
import emulated_graphs
import peft
import pytest
import torch
import transformers
from any_model import IMAGE_TOKEN, image_batch, tiny
from harness import DEVICE
from models import patch_and_compare, ran, same

import rooftile


@pytest.fixture(autouse=True)
def _in_fp32(monkeypatch):
    """cuDNN would run a tower's convolution in TF32, whose rounding depends on the count of images."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def gemma4(bidirectional):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    text = {
        "vocab_size": 64,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 0 if bidirectional else 8,
    }
    text |= {"num_hidden_layers": 2, "head_dim": 8, "global_head_dim": 8, "sliding_window": 3, "pad_token_id": 0}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "use_bidirectional_attention": bidirectional}
    vision = {"num_hidden_layers": 1, "head_dim": 16, "patch_size": 2, "pooling_kernel_size": 2}
    configs = {"text_config": sizes | text, "vision_config": sizes | vision | {"position_embedding_size": 8}}
    config = transformers.Gemma4Config(**configs, image_token_id=IMAGE_TOKEN)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).train()


def gemma4_batch():
    tokens = torch.tensor([[5, *[IMAGE_TOKEN] * 4, 7, 8, 9, 10, 11, 12], [0, 0, 5, *[IMAGE_TOKEN] * 4, 7, 8, 0, 0]])
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).flip(1).expand(2, -1, -1)
    images = {
        "pixel_values": torch.rand(2, 16, 12, generator=torch.Generator().manual_seed(0)),
        "image_position_ids": places,
    }
    text = {
        "input_ids": tokens,
        "attention_mask": tokens.sign(),
        "labels": tokens.where((tokens > 5) & (tokens < 60), -100),
    }
    return text | images | {"mm_token_type_ids": (tokens == IMAGE_TOKEN).long(), "use_cache": False}


def results(model, batch):
    batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
    return dict(zip(("loss", "gradients"), any_model.results(model.to(DEVICE), batch), strict=True))


compare = partial(patch_and_compare, results)


def skipped(report):
    return report.work.tokens_given - report.work.tokens_computed


@pytest.mark.parametrize("checkpoint", [None, "layers"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_gemma3_skips_its_padding_while_an_images_tokens_see_each_other(implementation, checkpoint):
    model = tiny("gemma3")
    model.set_attn_implementation(implementation)
    report = compare(model, image_batch(model), checkpoint=checkpoint)
    assert skipped(report) == 2 and not ran(report, ["attention"])


@pytest.mark.parametrize("bidirectional", ["vision", None])
def test_gemma4_skips_its_padding(bidirectional):
    report = compare(gemma4(bidirectional), gemma4_batch())
    assert skipped(report) == 4 and ("is not causal" in str(report)) == bool(bidirectional)


@pytest.mark.parametrize("checkpoint", [None, "layers"])
@pytest.mark.parametrize("kind", ["gemma3", "vision", None])
def test_batches_that_are_small_enough_for_graphs(kind, checkpoint, monkeypatch):
    """Only causal layers are replayed. Gemma 3 with images has none, and Gemma 4's full attention stays causal."""
    if DEVICE.type == "cpu":
        emulated_graphs.install(monkeypatch)
    model = tiny(kind) if kind == "gemma3" else gemma4(kind)
    inputs = image_batch(model) if kind == "gemma3" else gemma4_batch()
    expected, report = results(model, inputs), rooftile.patch(model, checkpoint=checkpoint)
    for _ in range(4):
        same(results(model, inputs), expected)
    assert bool(ran(report, ["graphs"])) == (kind != "gemma3")


def test_text_with_token_types_gets_our_attention():
    batch = any_model.text_batches()["padded"]
    report = compare(tiny("gemma3"), batch | {"token_type_ids": torch.zeros_like(batch["input_ids"])})
    assert skipped(report) == 7 and not report.fell_back


@pytest.mark.parametrize("asked", [{"skip_logits": False}, {"use_cache": True}, {"output_attentions": True}])
@pytest.mark.filterwarnings("ignore:rooftile")
def test_what_needs_the_whole_batch_gets_it(asked):
    model = tiny("gemma3")
    model.set_attn_implementation("eager")
    assert skipped(compare(model, image_batch(model) | asked)) == 0


def test_generation_from_an_image_is_unchanged():
    model = tiny("gemma3").eval()
    inputs = {name: x[:1] for name, x in image_batch(model).items() if name not in ("labels", "use_cache")}
    expected = model.generate(**inputs, max_new_tokens=4)
    rooftile.patch(model)
    assert model.generate(**inputs, max_new_tokens=4).tolist() == expected.tolist()


def test_a_hook_on_the_decoder_sees_real_masks():
    model, seen = tiny("gemma3"), []
    model.get_decoder().register_forward_pre_hook(lambda _, x, y: seen.append(y["attention_mask"]), with_kwargs=True)
    compare(model, image_batch(model))
    torch.testing.assert_close(seen[-1], seen[-2])


def with_images(model, numbers):
    """Return a row for each of these images. In a tower that takes patches, the second is larger than the first."""
    batch = image_batch(model)
    if "image_grid_thw" not in batch:
        return {name: x[numbers] if torch.is_tensor(x) else x for name, x in batch.items()}
    patches, grids = batch["pixel_values"].split([8, 24]), torch.tensor([[1, 2, 4], [1, 4, 6]])[numbers]
    rows = [torch.tensor([5, 61, *[IMAGE_TOKEN] * (int(x.prod()) // 4), 60, 7, 8]) for x in grids]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True)
    text = {"input_ids": tokens, "attention_mask": tokens.sign(), "labels": tokens.where(tokens % 60 > 5, -100)}
    images = {"pixel_values": torch.cat([patches[i] for i in numbers]), "image_grid_thw": grids}
    return batch | text | images | {name: (tokens == IMAGE_TOKEN).long() for name in batch if "type_ids" in name}


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_a_tower_attends_to_all_its_images_at_once(model_type):
    report = compare(model := tiny(model_type), with_images(model, [0, 1]))
    assert sum(entry.part == "attention" and ".visual." in entry.name for entry in report.ran) == 2
    assert skipped(report) == 4 and not ran(report, ["share_images"])


def test_a_towers_attention_through_the_kernels(kernels, launches):
    compare(model := tiny("qwen3_vl"), with_images(model, [0, 1]), head=False, norm=False, mlp=False, rope=False)
    assert [name for name, _, _ in launches].count("_attend") == 2 + 4


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "gemma3", "llava"])
@pytest.mark.parametrize("checkpoint", [None, "layers"])
def test_an_image_that_recurs_is_computed_once(model_type, checkpoint):
    report = compare(model := tiny(model_type), with_images(model, [1, 0, 1, 1, 0]), checkpoint=checkpoint)
    assert ran(report, ["share_images"])


def test_images_that_differ_in_one_value_are_told_apart():
    batch = with_images(model := tiny("llava"), [0, 0])
    batch["pixel_values"][1, 0, 0, 1] += 5
    assert not ran(compare(model, batch), ["share_images"])


def _tower(model):
    return model.model.vision_tower


def _drop(model):
    for module in _tower(model).modules():
        if type(getattr(module, "dropout", None)) is float:
            module.dropout = 0.3


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_drop, "a dropout is active"),
        (lambda x: list(_tower(x).modules())[-1].register_forward_hook(lambda _, x, y: y.roll(1, 0)), "a hook"),
    ],
)
def test_images_that_recur_may_still_differ(change, reason):
    change(model := tiny("gemma3"))
    assert f"share_images in 1 x SiglipVisionModel, because {reason}" in str(
        compare(model, with_images(model, [0, 1, 0]))
    )


def test_each_image_gets_its_own_gradient():
    def gradient(model):
        batch = with_images(model, [0, 0])
        batch["labels"][1], pixels = -100, batch["pixel_values"].requires_grad_()
        return {"pixels": torch.autograd.grad(model(**batch).loss, pixels)[0]}

    rooftile.patch(model := tiny("llava"))
    same(gradient(model), gradient(tiny("llava")))


def test_a_dropout_that_was_off_in_the_references_pass():
    def adapted():
        config = peft.LoraConfig(target_modules=["fc1"], lora_dropout=0.3, init_lora_weights=False)
        return peft.get_peft_model(tiny("gemma3"), config).train()

    # On a GPU, our adapters would draw other masks than PEFT's.
    batch, report = (
        with_images(tiny("gemma3"), [0, 1, 0]),
        rooftile.patch(model := adapted(), lora=DEVICE.type == "cpu"),
    )
    with torch.no_grad(), model.disable_adapter():
        model(**batch)
    same(results(model, batch), results(adapted(), batch))
    assert ran(report, ["share_images"]) and "a dropout is active" in str(report)


def test_images_are_shared_under_transformers_checkpointing():
    (model := tiny("gemma3")).gradient_checkpointing_enable()
    assert ran(compare(model, with_images(model, [0, 1, 0])), ["share_images"])


def test_the_texts_offsets_do_not_reach_a_towers_attention():
    batch = with_images(model := tiny("qwen3_vl"), [0, 1])
    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 11, 22], dtype=torch.int32))
    compare(model, batch | offsets | {"max_length_q": 11, "max_length_k": 11})


def test_a_decoder_whose_forward_is_wrapped_gets_real_masks():
    batch, seen = image_batch(model := tiny("gemma3")), []
    expected, decoder = results(model, batch), model.get_decoder()
    rooftile.patch(model)
    decoder.forward = lambda inner=decoder.forward, **x: seen.extend(x["attention_mask"].values()) or inner(**x)
    with pytest.warns(match="finished mask"):
        same(results(model, batch), expected)
    assert all(map(torch.is_tensor, seen))
