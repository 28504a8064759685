"""Patch a tiny model of each causal and image-text architecture in transformers, and compare it with the plain one.

Each trains on a plain batch, a padded one, a packed one, one with a common prompt and one with images, if it takes
them, and then samples. It prints the parts that ran, and any that are wrong.
If Liger-Kernel is installed, it also names the parts that only Liger has.
"""

import argparse
import inspect
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from any_model import (
    IMAGE_TEXT,
    MODEL_TYPES,
    batch_with_one_prompt,
    image_batch,
    packed_and_apart,
    results,
    sampled_and_scored,
    text_batches,
    tiny,
)

import rooftile
from rooftile.sampling.cache import CannotSample

PAGE = Path(__file__).parents[1] / "docs/models.md"
PARTS = "head", "layer", "norm", "residual", "mlp", "experts", "rope", "attention", "mixer", "unpad"
PARTS += "share_prefixes", "sample"
# This maps each of Liger's switches to our ops that do the same work.
LIGER = {
    "fused_linear_cross_entropy": {"linear_cross_entropy"},
    "rms_norm": {"rms_norm"},
    "layer_norm": {"layer_norm"},
    "swiglu": {"swiglu", "moe"},
    "geglu": {"geglu"},
    "relu_squared": {"relu_squared"},
    "rope": {"rope"},
}


class Verdict(NamedTuple):
    #: What went wrong, or why the model was not tried.
    remark: str = ""
    well: bool = True
    parts: tuple = ()
    ops: frozenset = frozenset()
    with_images: bool = False


def verdict(model_type, checkpoint=None, dtype=torch.float32):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    expected, failure = {}, ""
    try:
        plain = tiny(model_type).to(dtype)
        batches = text_batches() | ({"image": images} if (images := image_batch(plain)) else {})
        batches["one prompt"] = batch_with_one_prompt()
        if getattr(plain.config.get_text_config(), "output_router_logits", False):
            # Padding is skipped only if the router logits are not returned.
            batches["padded, with no router logits"] = batches["padded"] | {"output_router_logits": False}
    except Exception as error:
        batches, failure = {}, repr(error)
    for name, batch in batches.items():
        try:
            expected[name] = results(plain, batch)
        except Exception as error:
            failure = failure or repr(error)
    if not expected:
        in_fp32 = dtype == torch.float32
        return Verdict(f"not tried: {failure[:120]}" if in_fp32 else "WRONG in fp32, and has no fp64", in_fp32)
    model = tiny(model_type).to(dtype)
    try:
        report = rooftile.patch(model, checkpoint=checkpoint)
        for name, wanted in expected.items():
            if name == "packed" and any(entry.part == "mixer" for entry in report.ran):
                batches[name], apart = packed_and_apart()
                wanted = results(plain, apart)
            for found, exact in zip(results(model, batches[name]), wanted, strict=True):
                if (found - exact).norm() > 1e-3 * exact.norm() or found.isnan().any() > exact.isnan().any():
                    if dtype == torch.float32:
                        # Some random models magnify fp32's rounding errors this much, so fp64 decides.
                        return verdict(model_type, checkpoint, torch.float64)
                    return Verdict(f"WRONG on the {name} batch, by {(found - exact).norm() / exact.norm():.2g}", False)
        with suppress(CannotSample):
            if not torch.allclose(*(x.double() for x in sampled_and_scored(model, plain)), atol=1e-3):
                return Verdict("WRONG in its samples", False)
    except Exception as error:
        return Verdict(f"CRASHED: {error!r}", False)
    reasons = {f"{e.part}: {e.kind}: {e.note}" for e in (*report.skipped, *report.fell_back) if e.note != "it has none"}
    # A head that only gets `cross_entropy` still holds its logits.
    ran = {entry.part for entry in report.ran if entry.note != "cross_entropy"}
    ops = {entry.note.split(",")[0] for entry in (*report.ran, *report.patched)}
    parts = tuple(part for part in PARTS if part in ran)
    return Verdict("; ".join(sorted(reasons)), True, parts, frozenset(ops), "image" in expected)


def only_in_liger(model_type, found):
    with suppress(ImportError, KeyError):
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

        switches = inspect.signature(MODEL_TYPE_TO_APPLY_LIGER_FN[model_type]).parameters.values()
        return [x.name for x in switches if x.default is True and x.name in LIGER and not LIGER[x.name] & found.ops]
    return []


def page(verdicts):
    rows = defaultdict(list)
    for name, found in verdicts.items():
        mark = "" if name not in IMAGE_TEXT else " ▣" if found.with_images else " □"
        rows[None if found.remark.startswith("not tried") else found.parts].append(name + mark * bool(found.ops))
    untried = rows.pop(None, [])
    lines = [
        "# Models\n",
        "These are the [parts](hugging-face.md) that ran, on a CPU, in a tiny model of each architecture in",
        f"transformers {transformers.__version__}. Each model's losses and gradients equalled the unpatched one's.",
        "A model with `layer` runs on the engine. With `mixer`, packed documents were compared with each run alone.",
        "A model's settings can change its parts, so print your own report.",
        "`tools/architectures.py --write` makes this page.\n",
        "An image-text model is marked ▣ if it was given images, and □ if only text.\n",
        "| Parts | `model_type` |\n|---|---|",
    ]
    for parts in sorted(rows, key=lambda parts: (-len(parts), [PARTS.index(part) for part in parts])):
        lines.append(f"| {', '.join(parts) or 'none'} | {', '.join(rows[parts])} |")
    lines.append(f"\nNot tried, because no tiny model could be built and trained even unpatched: {', '.join(untried)}.")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--checkpoint", help="the level to patch with")
    parser.add_argument("--workers", type=int, help="default: one for each core")
    parser.add_argument("--write", action="store_true", help=f"rewrite docs/{PAGE.name}")
    args, verdicts = parser.parse_args(), {}
    types = args.types or MODEL_TYPES
    with ProcessPoolExecutor(args.workers) as pool:
        for name, found in zip(types, pool.map(partial(verdict, checkpoint=args.checkpoint), types), strict=True):
            lacking = "".join(f" ONLY IN LIGER: {part}" for part in only_in_liger(name, found))
            print(
                f"{name:24}{' '.join(found.parts)}{' +images' * found.with_images}{lacking} | {found.remark}",
                flush=True,
            )
            verdicts[name] = found
    well = all(found.well for found in verdicts.values())
    if args.write and well and not args.types:
        PAGE.write_text(page(verdicts))
    return int(not well)


if __name__ == "__main__":
    sys.exit(main())
