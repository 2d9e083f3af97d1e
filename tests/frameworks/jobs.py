"""One small LoRA job in each framework's own words: 4 × 1 on each card, with evaluation."""

import json

import yaml

_TRAINER = {
    "model_name_or_path": "model",
    "output_dir": "output",
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "max_steps": 2,
    "bf16": True,
    "report_to": "none",
}
SFT = {
    "llamafactory": {
        **_TRAINER,
        **{"stage": "sft", "do_train": True, "finetuning_type": "lora", "template": "default"},
        **{"dataset": "records", "cutoff_len": 4096, "val_size": 4, "overwrite_cache": True},
    },
    "axolotl": {
        **{"base_model": "model", "output_dir": "output", "micro_batch_size": 4, "gradient_accumulation_steps": 1},
        **{"max_steps": 2, "bf16": True, "learning_rate": 1e-4, "gradient_checkpointing": True, "val_set_size": 4},
        **{"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True, "sequence_len": 4096},
        # Triton kernels, which compute nothing on the emulator.
        **{f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")},
        "datasets": [{"path": "data/text/train.jsonl", "ds_type": "json", "type": "completion"}],
        "dataset_prepared_path": "prepared",
        "dataset_num_proc": 1,
    },
    "trl": {
        **_TRAINER,
        **{"dataset_name": "data/text", "max_length": 4096, "use_peft": True, "dtype": "bfloat16"},
        **{"eval_strategy": "epoch", "dataset_test_split": "train", "per_device_eval_batch_size": 2},
    },
}
COMMANDS = {
    "llamafactory": "llamafactory-cli train job.yaml",
    "axolotl": "axolotl train job.yaml",
    "trl": "trl sft --config job.yaml",
}


def write_job(project, framework, **changes):
    settings = {key: value for key, value in {**SFT[framework], **changes}.items() if value is not None}
    project.write("job.yaml", yaml.safe_dump(settings))


def saved_weights(project):
    """The names of the tensors in the output folder's own safetensors files."""
    names = []
    for path in project.path.glob("output/*.safetensors"):
        with path.open("rb") as file:
            names += json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return [name for name in names if name != "__metadata__"]
