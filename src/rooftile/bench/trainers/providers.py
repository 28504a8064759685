"""Builds a job's trainer as a user of each provider would."""

import zlib
from pathlib import Path
from typing import Any

import torch

from rooftile.bench.trainers import images, inputs
from rooftile.bench.trainers.jobs import OURS, SAMPLES, TrainerJob
from rooftile.bench.workload import Unavailable, require

_MAX_LENGTH = 2048
_LORA = {
    "r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.0,
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}


def import_libraries(job: TrainerJob, provider: str, device: torch.device) -> None:
    """Raises `Unavailable` if the provider cannot run the job here."""
    if provider in ("liger", "unsloth") and device.type == "cpu":
        raise Unavailable("it needs a GPU")
    if provider == "unsloth":
        # Unsloth must be imported before the libraries that it changes.
        require("unsloth")
    require(f"trl.trainer.{job.trainer.lower()}_trainer")
    if job.weights != "full":
        require("peft")
    if job.weights == "QLoRA":
        require("bitsandbytes")
    if provider == "liger":
        supported = require("liger_kernel.transformers.monkey_patch").MODEL_TYPE_TO_APPLY_LIGER_FN
        if job.architecture.model_type not in supported:
            raise Unavailable(f"it has no patch for {job.architecture.model_type}")


def new_trainer(
    job: TrainerJob, provider: str, folder: Path, device: torch.device, examples: list[dict[str, Any]], **options: Any
) -> Any:
    """Build a trainer that takes the examples in order. The options are for our callback."""
    trl = require("trl")
    require("transformers").set_seed(0)
    keywords = _load_with_unsloth(job, folder) if provider == "unsloth" else _load(job, folder, device)
    if provider == OURS:
        keywords["callbacks"] = [require("rooftile.integrations.trainer").RooftileCallback(**options)]
    if job.trainer == "GRPO":
        keywords["reward_funcs"] = _arbitrary_reward
    if job.image_side:
        keywords["data_collator"] = images.Collator(job)
    trainer = getattr(trl, f"{job.trainer}Trainer")(
        args=getattr(trl, f"{job.trainer}Config")(**_settings(job, provider, device)),
        train_dataset=require("datasets").Dataset.from_list(examples),
        **keywords,
    )
    if provider == "compile":
        for module in trainer.model.modules():
            if type(module).__name__.endswith("DecoderLayer"):
                module.compile(dynamic=True)
    return trainer


def ops_and_plan(trainer: Any) -> tuple[list[str], str]:
    """Return our ops that the model has run, and its last step's memory plan. Another checkout may have no plan."""
    callback_class = require("rooftile.integrations.trainer").RooftileCallback
    (callback,) = (x for x in trainer.callback_handler.callbacks if isinstance(x, callback_class))
    return sorted({entry.note for entry in callback.report.ran}), str(getattr(callback.report, "plan", ""))


def _settings(job: TrainerJob, provider: str, device: torch.device) -> dict[str, Any]:
    settings = {
        "output_dir": "trainer",
        "per_device_train_batch_size": job.batch,
        "gradient_accumulation_steps": job.accumulation,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": device.type == "cpu",
        "use_liger_kernel": provider == "liger",
        # These are TRL's defaults. They are spelt out because Unsloth has other defaults.
        "bf16": True,
        "optim": "adamw_torch_fused",
        "max_grad_norm": 1.0,
    }
    if job.trainer == "GRPO":
        return settings | {"num_generations": SAMPLES, "max_completion_length": job.answer, "shuffle_dataset": False}
    if job.image_side:
        settings |= {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    if provider == "unsloth":
        # Unsloth would otherwise start a process for each core to prepare a few examples.
        settings["dataset_num_proc"] = 1
    return settings | {"max_length": _MAX_LENGTH, "train_sampling_strategy": "sequential"}


def _load(job: TrainerJob, folder: Path, device: torch.device) -> dict[str, Any]:
    transformers = require("transformers")
    options = {"dtype": torch.float32 if job.weights == "full" else torch.bfloat16, "device_map": {"": device}}
    if job.weights == "QLoRA":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    return {
        "model": inputs.auto_class(job).from_pretrained(folder, **options),
        "processing_class": transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        "peft_config": None if job.weights == "full" else require("peft").LoraConfig(task_type="CAUSAL_LM", **_LORA),
    }


def _load_with_unsloth(job: TrainerJob, folder: Path) -> dict[str, Any]:
    loader = require("unsloth").FastLanguageModel
    options = {"full_finetuning": True, "float32_mixed_precision": True} if job.weights == "full" else {}
    model, tokenizer = loader.from_pretrained(
        model_name=str(folder), max_seq_length=_MAX_LENGTH, load_in_4bit=job.weights == "QLoRA", **options
    )
    if job.weights != "full":
        model = loader.get_peft_model(model, use_gradient_checkpointing="unsloth", random_state=0, **_LORA)
    return {"model": model, "processing_class": tokenizer}


def _arbitrary_reward(completions: list[str], **_: Any) -> list[float]:
    """Return rewards that differ within a group, so that each completion has a gradient."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]
