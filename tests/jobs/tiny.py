"""A small Trainer job that takes only flags. --quirk makes it misbehave in the ways that people's scripts do."""

import dataclasses
import json
import os
import random
import shutil
import signal
import socket
import sys
import time

if "deaf" in sys.argv:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "ACCELERATE_USE_FSDP"):
        os.environ.pop(name, None)
    del sys.argv[sys.argv.index("deaf") + 1 :]  # whatever autofit appends

import tokenizers
import torch
import transformers


@dataclasses.dataclass
class Job:
    quirk: str = ""
    model_name_or_path: str | None = None
    hidden: int = 64
    layers: int = 2
    vocabulary: int = 128
    rows: int = 96
    max_length: int = 64
    usual_length: int = 0  # if set, only the last row is longer
    tail: float = 0.0  # if set, lengths are log-normal around the usual one, with this sigma
    eval_rows: int = 0
    eval_length: int = 0
    dtype: str = "float32"
    attn_implementation: str = "sdpa"
    lora_rank: int = 0
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_quant_storage: str = "uint8"
    hf_token: str = ""


if "deaf_to_offload" in " ".join(sys.argv) and "--deepspeed" in sys.argv:
    with open(sys.argv[sys.argv.index("--deepspeed") + 1]) as file:
        deepspeed = json.load(file)
    deepspeed["zero_optimization"].pop("offload_optimizer", None)
    sys.argv += ["--deepspeed", json.dumps(deepspeed)]

job, args = transformers.HfArgumentParser((Job, transformers.TrainingArguments)).parse_args_into_dataclasses()
quirks = set(job.quirk.split(","))
rank = args.process_index
transformers.set_seed(0)

if "ignores_micro_batch" in quirks:
    args.per_device_train_batch_size = 8
if "ignores_checkpointing" in quirks:
    args.gradient_checkpointing = args.activation_checkpointing = False
if "checks_global_batch" in quirks:
    assert args.per_device_train_batch_size * args.gradient_accumulation_steps == 16, "the recipe needs 16 samples"
if "clips_under_deepspeed" in quirks and args.deepspeed:
    args.hf_deepspeed_config.config["gradient_clipping"] = args.max_grad_norm = 0.25
if "crashes" in quirks:
    raise KeyError("no column named 'text'")
if "leaks_token" in quirks:
    print("logging in with", job.hf_token, os.environ["MY_API_KEY"])
if "makes_output" in quirks:
    os.mkdir(args.output_dir)
if "writes_early" in quirks:
    os.listdir(args.output_dir)  # the user has made it
    output = sys.argv[sys.argv.index("--output_dir") + 1]
    os.makedirs(f"{output}/logs", exist_ok=True)
    with open(f"{output}/logs/args.txt", "w") as file:
        file.write("started")
    torch.save({}, f"{output}/early.pt")
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(f"{output}/tokenizer.json")
    assert "README" in os.listdir(output)
    shutil.rmtree("old")
    for name in ("notes.txt", "diary.txt"):
        with open(name, "a") as file:
            file.write("run\n")

options = {"attn_implementation": job.attn_implementation}
options["dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype"] = getattr(torch, job.dtype)
if job.load_in_4bit or job.load_in_8bit:
    options["quantization_config"] = transformers.BitsAndBytesConfig(
        load_in_4bit=job.load_in_4bit,
        load_in_8bit=job.load_in_8bit,
        bnb_4bit_compute_dtype=getattr(torch, job.dtype),
        bnb_4bit_quant_storage=job.bnb_4bit_quant_storage,
    )
if job.model_name_or_path:
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model_name_or_path, **options)
else:
    config = transformers.LlamaConfig(
        vocab_size=job.vocabulary,
        hidden_size=job.hidden,
        intermediate_size=2 * job.hidden,
        num_hidden_layers=job.layers,
        num_attention_heads=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
model.config.use_cache = False
if job.lora_rank:
    import peft

    model.enable_input_require_grads()
    lora = peft.LoraConfig(r=job.lora_rank, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)


def make_rows(lengths):
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(job.vocabulary, (length,), generator=generator)} for length in lengths]


top = job.usual_length or job.max_length
lengths = [random.Random(row).randint(top // 2, top) for row in range(job.rows - 1)] + [job.max_length]
if job.tail:
    lengths = [max(2, int(top * random.Random(row).lognormvariate(0, job.tail))) for row in range(job.rows)]
rows = make_rows(min(length, job.max_length) for length in lengths)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield from make_rows([job.usual_length] * 64)


def collate(samples):
    labels = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], batch_first=True, padding_value=-100)
    if "crashes_at_2" in quirks and len(samples) == 2:
        raise ValueError("cannot batch two")
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


class Misbehave(transformers.TrainerCallback):
    hoard = []  # noqa: RUF012

    def on_step_begin(self, args, state, control, **_):
        if "leaks" in quirks:
            self.hoard.append(torch.empty(2**25, dtype=torch.uint8, device=args.device))
        if state.global_step < 3 or rank != args.world_size - 1:
            return
        if "litters" in quirks and state.global_step == 3:
            self.litter()
        if "hangs" in quirks:
            time.sleep(3600)
        if "is_killed" in quirks:
            os.kill(os.getpid(), signal.SIGKILL)
        if "fills_disk" in quirks:
            with open("/dev/full", "wb", buffering=0) as full:
                full.write(b"x")
        while "eats_host" in quirks:
            self.hoard.append(b"x" * 2**25)
            time.sleep(0.1)
        if "runs_out" in quirks:
            torch.empty(2**40, device=args.device)
        if "skips_on_oom" in quirks:
            try:
                torch.empty(2**40, device=args.device)
            except torch.OutOfMemoryError:
                time.sleep(3600)

    def litter(self):
        """A daemon with a port and a file in /dev/shm, as data servers and compile workers leave them."""
        listener, name = socket.create_server(("127.0.0.1", 0)), f"/dev/shm/tiny-{os.getpid()}"
        os.open(name, os.O_CREAT | os.O_RDWR)
        if os.fork() == 0:
            os.setsid()
            time.sleep(3600)
        ports = [listener.getsockname()[1], int(os.environ["MASTER_PORT"])]
        print("litter:", json.dumps({"ports": ports, "file": name, "time": time.time()}), flush=True)


class InBatchTrainer(transformers.Trainer):
    """Each sample is told apart from the others of its micro-batch."""

    def compute_loss(self, model, inputs, **_):
        vectors = model(input_ids=inputs["input_ids"]).logits.mean(1)
        scores = vectors @ vectors.T
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores))) + vectors.square().mean()


trainer = (InBatchTrainer if "in_batch_loss" in quirks else transformers.Trainer)(
    model=model,
    args=args,
    train_dataset=Stream() if "streams" in quirks else rows,
    eval_dataset=make_rows([job.eval_length or job.max_length] * job.eval_rows) or None,
    data_collator=collate,
    callbacks=[Misbehave(), *[transformers.EarlyStoppingCallback()] * ("stops_early" in quirks)],
    compute_metrics=(lambda _: {}) if "keeps_logits" in quirks else None,
)
if "gathers_on_device" in quirks and trainer.is_fsdp_enabled:
    trainer.accelerator.state.fsdp_plugin.optim_state_dict_config.offload_to_cpu = False
if "saves_flat_under_fsdp" in quirks and trainer.is_fsdp_enabled:
    save = trainer._save
    trainer._save = lambda folder, state_dict: save(folder, {key: value.flatten() for key, value in state_dict.items()})
if "in_order" in quirks:
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
if "in_batch_loss" in quirks:
    trainer.model_accepts_loss_kwargs = False
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_state()
if rank == 0:
    update = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    print(json.dumps({"finished": trainer.state.global_step, "global_batch": update}))
if args.device.type == "cuda":
    print("most allocated:", torch.cuda.max_memory_allocated(), flush=True)
trainer.accelerator.end_training()
