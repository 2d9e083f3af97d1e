"""An ordinary Trainer job, which the emulator's tests and benchmark measure. `measure` runs it."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.emulator.cards import GIB, HERE, Cards
from tests.emulator.clock import busy_seconds

LAYOUTS = ("plain", "fsdp1", "fsdp2", "zero3")  # plain is DDP on several cards


def measure(cards: Cards, model: Path, *options: object) -> list[dict]:
    """Runs the job on all of `cards`, and gives rank 0's figures for each micro-batch size."""
    ranks = len(cards.uuids)
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher = [*launcher, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        command = [sys.executable, *launcher, "-m", "tests.emulator.job", model, figures, *map(str, options)]
        done = subprocess.run(command, env=cards.env, cwd=HERE.parents[1], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the job failed:\n{done.stderr[-6000:]}")
        return json.loads(figures.read_text())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("figures", type=Path, help="the JSON file to write")
    parser.add_argument("--seq-len", type=int, default=4096)
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[1], help="each is used for --steps steps")
    parser.add_argument("--steps", type=int, default=2, help="the first step creates the optimizer's state")
    parser.add_argument("--layout", choices=LAYOUTS, default="plain")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--autocast", action="store_true", help="bf16 mixed precision")
    parser.add_argument("--lora", action="store_true", help="rank 16, on attention's projections")
    parser.add_argument("--nf4", action="store_true")
    parser.add_argument("--liger", action="store_true", help="fused loss, RMSNorm and RoPE")
    parser.add_argument("--save", help="a folder for one checkpoint, with the optimizer's state")
    return parser.parse_args()


def training_arguments(options: argparse.Namespace):
    import transformers

    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    layouts = {
        "plain": {"ddp_find_unused_parameters": False},
        "fsdp1": {"fsdp": True, "fsdp_config": {"version": 1, "use_orig_params": False}},
        "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
        "zero3": {"deepspeed": {"zero_optimization": zero, "bf16": {"enabled": "auto"}, **auto}},
    }
    steps = options.steps * len(options.micro_batch)
    return transformers.TrainingArguments(
        options.save or options.figures.parent,
        max_steps=steps,
        per_device_train_batch_size=1,
        gradient_checkpointing=options.checkpointing,
        gradient_checkpointing_kwargs={"use_reentrant": True},  # the default when the published runs were made
        optim="adamw_torch",
        learning_rate=1e-3,
        bf16=options.autocast,
        use_liger_kernel=options.liger,
        liger_kernel_config={"swiglu": False},
        logging_steps=1,
        save_strategy="steps" if options.save else "no",
        save_steps=steps,
        report_to=[],
        disable_tqdm=True,
        **layouts[options.layout],
    )


def load_model(options: argparse.Namespace):
    import torch
    import transformers

    extra = {}
    if options.nf4:
        extra["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, use_cache=False, **extra)
    if not options.lora:
        return model
    import peft

    if options.nf4:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=options.checkpointing)
    model.enable_input_require_grads()
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    lora = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=targets, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False)


class HostPeak(threading.Thread):
    """The most RAM of its own that this process has held. `ru_maxrss` would add mapped files, such as torch's."""

    def __init__(self):
        super().__init__(daemon=True)
        self.bytes = 0

    def run(self) -> None:
        while True:
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            self.bytes = max(self.bytes, 1024 * int(status["RssAnon"].split()[0]))
            time.sleep(0.05)


def main(options: argparse.Namespace) -> None:
    import torch
    import transformers

    host = HostPeak()
    host.start()
    clock = busy_seconds if "NOGPU_STATE" in os.environ else time.monotonic
    figures = []

    class Trainer(transformers.Trainer):
        """Changes the micro-batch as it goes, since loading a model costs more than measuring it."""

        def get_batch_samples(self, *arguments):
            (batch,), tokens = super().get_batch_samples(*arguments)
            size = options.micro_batch[self.state.global_step // options.steps]
            return [{key: value.repeat(size, 1) for key, value in batch.items()}], tokens * size

    class Measure(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step % options.steps == 0:
                figures.append({"losses": []})
            if torch.cuda.is_available():
                torch.cuda.reset_peak_memory_stats()
            self.started = clock()

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                figures[-1]["losses"].append(logs["loss"])
                figures[-1]["step_seconds"] = clock() - self.started
                figures[-1]["allocated_gib"] = torch.cuda.max_memory_allocated() / GIB
                figures[-1]["reserved_gib"] = torch.cuda.max_memory_reserved() / GIB

    arguments = training_arguments(options)
    tokens = torch.randint(100, (64, options.seq_len), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row)} for row in tokens]
    trainer = Trainer(load_model(options), arguments, train_dataset=rows, callbacks=[Measure()])
    trainer.train()
    engine = type(trainer.model_wrapped).__name__
    host_gib = trainer.accelerator.gather(torch.tensor([host.bytes / GIB], device=arguments.device)).max().item()
    if trainer.is_world_process_zero():
        common = {"engine": engine, "device": arguments.device.type, "host_gib": host_gib}
        options.figures.write_text(json.dumps([each | common for each in figures]))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(parse_options())
