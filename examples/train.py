"""Fine-tunes a causal language model with Trainer. It knows nothing of autofit.

    accelerate launch train.py --config config.yaml [--any_key value ...]

With no model and no data named, it trains a small Llama on the documentation that ships with Python.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
import yaml


@dataclasses.dataclass
class Job:
    model_name_or_path: str | None = None
    data_file: str | None = None  # text, with a blank line between samples
    max_length: int = 256
    packing: bool = False
    eval_share: float = 0.0
    dtype: str = "float32"
    attn_implementation: str = "sdpa"
    lora_rank: int = 0
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_quant_storage: str = "uint8"


def read_arguments() -> tuple[Job, transformers.TrainingArguments]:
    """The YAML's keys, and then any flags on top of them."""
    first = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    first.add_argument("--config")
    known, flags = first.parse_known_args()
    parser = transformers.HfArgumentParser((Job, transformers.TrainingArguments))
    if known.config is None:
        return parser.parse_args_into_dataclasses(flags)
    settings = yaml.safe_load(Path(known.config).read_text(encoding="utf-8"))
    if flags:
        parser.set_defaults(**settings)
        # transformers 4 demands this flag even when it has a default.
        return parser.parse_args_into_dataclasses(["--output_dir", settings.get("output_dir", "output"), *flags])
    return parser.parse_dict(settings)


def load_model(job: Job) -> transformers.PreTrainedModel:
    dtype = getattr(torch, job.dtype)
    options = {"attn_implementation": job.attn_implementation}
    options["dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype"] = dtype
    if job.model_name_or_path is None:
        shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
        return transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(vocab_size=256, **shape), **options
        )
    if job.load_in_4bit or job.load_in_8bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=job.load_in_4bit,
            load_in_8bit=job.load_in_8bit,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=job.bnb_4bit_quant_storage,
        )
    return transformers.AutoModelForCausalLM.from_pretrained(job.model_name_or_path, **options)


def add_adapters(model: transformers.PreTrainedModel, rank: int) -> torch.nn.Module:
    import peft

    model.enable_input_require_grads()
    config = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def tokenize(job: Job, texts: list[str]) -> list[list[int]]:
    """With the model's tokenizer, or as bytes if it has none."""
    name = job.model_name_or_path
    if name is None or (Path(name).is_dir() and not any(Path(name).glob("tokenizer*"))):
        return [list(text.encode()) for text in texts]
    return transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]


def load_rows(job: Job) -> list[dict[str, list[int]]]:
    text = Path(job.data_file).read_text(encoding="utf-8") if job.data_file else "\n\n".join(topics.values())
    samples = tokenize(job, [sample for sample in text.split("\n\n") if len(sample.strip()) > 20])
    if job.packing:
        tokens = [token for sample in samples for token in sample]
        samples = [tokens[at : at + job.max_length] for at in range(0, len(tokens) - job.max_length, job.max_length)]
    return [{"input_ids": sample[: job.max_length]} for sample in samples]


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    sequences = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


def main() -> None:
    job, arguments = read_arguments()
    transformers.set_seed(arguments.seed)
    model = load_model(job)
    model.config.use_cache = False
    if job.lora_rank:
        model = add_adapters(model, job.lora_rank)
    rows = load_rows(job)
    held_out = int(len(rows) * job.eval_share)
    trainer = transformers.Trainer(
        model=model,
        args=arguments,
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out] or None,
        data_collator=collate,
    )
    metrics = trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint).metrics
    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        print("finished:", json.dumps({"steps": trainer.state.global_step, **metrics}), file=sys.stderr)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
