"""Jobs of the frameworks, and just enough of their sources to read and write those jobs."""

import yaml

from autofit.core.facts import Flag

TRAINER = "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps gradient_checkpointing"
TRAINER += (
    " optim deepspeed dataloader_num_workers output_dir learning_rate eval_strategy save_strategy use_liger_kernel"
)
# A few fields of each, in the files in which the real package has them.
PACKAGES = {
    "transformers/training_args.py": TRAINER,
    "llamafactory/hparams/model_args.py": "disable_gradient_checkpointing use_unsloth_gc flash_attn enable_liger_kernel"
    " quantization_bit cutoff_len stage finetuning_type pure_bf16 tokenized_path",
    "axolotl/utils/schemas/config.py": "micro_batch_size gradient_accumulation_steps batch_size eval_batch_size rl"
    " gradient_checkpointing activation_offloading attn_implementation flash_attention"
    " load_in_4bit load_in_8bit adapter sequence_len optimizer plugins deepspeed fsdp fsdp_config fsdp_version"
    " learning_rate output_dir save_strategy dataloader_num_workers",
    "axolotl/integrations/liger/args.py": "liger_fused_linear_cross_entropy",
    "trl/scripts/utils.py": "dataset_name",
    "trl/trainer/sft_config.py": "max_length activation_offloading attn_implementation load_in_4bit load_in_8bit dtype",
}
SHARED = "learning_rate: 1e-4  # as typed\ngradient_accumulation_steps: 1\n"
CONFIGS = {
    "llamafactory": SHARED + "per_device_train_batch_size: 8\ncutoff_len: 4096\n",
    "axolotl": SHARED + "micro_batch_size: 8\nsequence_len: 4096\nadapter: lora\nflash_attention:\ndeepspeed:\n",
    "trl": SHARED + "per_device_train_batch_size: 8\nmax_length: 4096\n",
}
COMMANDS = {
    "llamafactory-cli train x.yaml": "llamafactory",
    "accelerate launch --num_processes 2 src/train.py x.yaml cutoff_len=4096": "llamafactory",
    "axolotl train x.yaml": "axolotl",
    "axolotl train x.yaml --micro-batch-size 8 --launcher torchrun -- --nproc_per_node=2": "axolotl",
    "accelerate launch -m axolotl.cli.train x.yaml --sequence_len=4096": "axolotl",
    "trl sft --config x.yaml": "trl",
    "trl dpo --num_processes 2 --config x.yaml": "trl",
    "torchrun --nproc_per_node 2 -m trl.scripts.sft --config x.yaml": "trl",
}


def install(desk):
    for path, fields in PACKAGES.items():
        desk.file(f"site/{path.partition('/')[0]}/__init__.py", "")
        desk.file(f"site/{path}", "class Arguments:\n" + "".join(f"    {name}: int\n" for name in fields.split()))
    desk.file("site/trl/cli/commands/training.py", "from torch.distributed.run import main")
    desk.file("site/trl/accelerate_configs/zero2.yaml", "distributed_type: DEEPSPEED\nnum_processes: 8\n")
    desk.file("src/train.py", "from llamafactory.train.tuner import run_exp\nrun_exp()\n")
    desk.env["PYTHONPATH"] = str(desk.path / "site")
    return desk


def learned(framework):
    """What a launch shows of the framework's parser."""
    names = " ".join(text for path, text in PACKAGES.items() if path.startswith((framework, "transformers"))).split()
    flags = tuple(Flag(names=(f"--{name}",), dest=name) for name in names)
    return {"llamafactory": {"more": {"keys": dict.fromkeys(names)}}, "trl": {"flags": flags}}.get(framework, {})


def write(desk, line, text=None, **changes):
    framework = COMMANDS.get(line) or next(name for name in CONFIGS if name in line)
    desk.file("x.yaml", CONFIGS[framework] if text is None else text)
    return desk.write(desk.job(line), **learned(framework), **changes)


def settings(written):
    return yaml.safe_load(written.files["x.yaml"])
