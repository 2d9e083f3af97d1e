"""The jobs. docs/outside.md says how each limit was chosen."""

from tests.outside.case import TORCHRUN, Case
from tests.outside.other_loops import OTHER_LOOPS
from tests.outside.sources import Source
from tests.project import GiB, MiB


def transformers_example(path: str) -> Source:
    return Source("quic-meetkuma/transformers", f"examples/pytorch/{path}")


# evaluate.load("accuracy") takes a folder of that name before it asks the Hub.
ACCURACY = {"accuracy/accuracy.py": Source("huggingface/evaluate", "metrics/accuracy/accuracy.py")}
ACCELERATE = "accelerate launch --num_processes 1"
TRAINER = "--model_name_or_path model --output_dir output --report_to none --learning_rate 1e-3 --max_steps 4"
BATCH = "--per_device_train_batch_size 32 --per_device_eval_batch_size 2"
TEXT_FILES = "--train_file data/train.json --validation_file data/test.json"
OTHER_DRAWS = r"random"
OTHER_GRADIENT = r"gradient"

ON_CPU = [
    Case(
        name="clm",
        script=transformers_example("language-modeling/run_clm.py"),
        beside=ACCURACY,
        inputs={"model": "llama", "data": "text"},
        arguments=f"{TRAINER} {BATCH} {TEXT_FILES} --block_size 128 --do_train --do_eval --warmup_steps 1",
        updates=4,
        memory_bytes=16 * MiB,
        split="changes",
    ),
    Case(
        name="clm_no_trainer",
        script=transformers_example("language-modeling/run_clm_no_trainer.py"),
        inputs={"model": "llama", "data": "text"},
        launcher=ACCELERATE,
        arguments=f"--model_name_or_path model --output_dir output {BATCH} {TEXT_FILES} --block_size 128 --seed 0"
        " --learning_rate 1e-3 --num_warmup_steps 1 --max_train_steps 4",
        updates=4,
        memory_bytes=20 * MiB,
        split="changes",
    ),
    Case(
        name="mlm",
        script=transformers_example("language-modeling/run_mlm.py"),
        inputs={"model": "modernbert", "data": "text"},
        arguments=f"{TRAINER} {BATCH} {TEXT_FILES} --max_seq_length 128 --do_train",
        updates=4,
        memory_bytes=16 * MiB,
        split="changes",
        losses_differ_because=OTHER_DRAWS,
    ),
    Case(
        name="glue",
        script=transformers_example("text-classification/run_glue.py"),
        beside=ACCURACY,
        inputs={"model": "bert", "data": "labelled-text"},
        arguments=f"{TRAINER} {BATCH} {TEXT_FILES} --max_seq_length 128 --do_train --do_eval",
        updates=4,
        memory_bytes=32 * MiB,
        # Trainer leaves it to BERT to divide its loss by the accumulation, and BERT does not.
        split="stays",
        split_stays_because=OTHER_GRADIENT,
    ),
    Case(
        name="image_classification",
        script=transformers_example("image-classification/run_image_classification.py"),
        beside=ACCURACY,
        inputs={"model": "vit", "data": "labelled-images"},
        arguments=f"{TRAINER} {BATCH} --train_dir data --remove_unused_columns false --do_train --do_eval",
        updates=4,
        memory_bytes=16 * MiB,
    ),
    Case(
        name="clip",
        script=transformers_example("contrastive-image-text/run_clip.py"),
        inputs={"model": "clip", "data": "pairs"},
        arguments=f"{TRAINER} {BATCH} --train_file data/train.json --image_column image --caption_column caption"
        " --max_seq_length 48 --remove_unused_columns false --do_train",
        updates=4,
        memory_bytes=24 * MiB,
        # The other samples of a micro-batch are each one's negatives.
        split="stays",
        split_stays_because=OTHER_GRADIENT,
    ),
    Case(
        name="text_to_image",
        script=Source("huggingface/diffusers", "examples/text_to_image/train_text_to_image.py"),
        inputs={"model": "stable-diffusion", "data": "captioned-images"},
        launcher=ACCELERATE,
        arguments="--pretrained_model_name_or_path model --train_data_dir data --output_dir output --resolution 16"
        " --train_batch_size 16 --max_train_steps 4 --learning_rate 1e-5 --scale_lr --seed 0",
        updates=4,
        counts_tensors=False,  # counting makes convolutions many times slower
        memory_bytes=12 * MiB,
        # --scale_lr multiplies by micro-batch × accumulation, which every split keeps.
        split="changes",
        losses_differ_because=OTHER_DRAWS,
    ),
    Case(
        name="peft_sft",
        script=Source("huggingface/peft", "examples/sft/train.py"),
        beside={"utils.py": Source("huggingface/peft", "examples/sft/utils.py")},
        inputs={"model": "llama", "data": "text"},
        arguments=f"{TRAINER} {BATCH} --dataset_name data --max_length 128 --bf16 false"
        " --use_peft_lora --lora_r 4 --lora_dropout 0",
        updates=4,
        memory_bytes=160 * MiB,
        split="changes",
    ),
    Case(
        name="simcse",
        script=Source(
            "huggingface/sentence-transformers",
            "examples/sentence_transformer/unsupervised_learning/SimCSE/train_simcse_from_file.py",
        ),
        # The model's name is in the code, and a folder of that name comes before the Hub.
        inputs={"distilbert/distilroberta-base": "bert", "data": "text"},
        arguments="data/lines.txt",
        updates=4,
        memory_bytes=200 * MiB,
        # In-batch negatives, with the batch size in the code.
        fits=True,
        split="stays",
    ),
]

AT_FULL_SIZE = [
    Case(
        name="full_size_clm",
        script=transformers_example("language-modeling/run_clm.py"),
        inputs={"model": "llama-3.2-1b", "data": "long-text"},
        arguments=f"{TRAINER} {TEXT_FILES} --block_size 1024 --do_train --per_device_train_batch_size 8"
        " --dtype bfloat16 --bf16",
        updates=4,
        gpus=1,
        memory_bytes=24 * GiB,
    ),
    Case(
        name="full_size_trl",
        script=Source("huggingface/trl", "trl/scripts/sft.py"),
        inputs={"model": "llama-3.2-1b", "data": "long-text"},
        launcher=TORCHRUN,
        arguments=f"{TRAINER} --dataset_name data --max_length 1024 --per_device_train_batch_size 8"
        " --dtype bfloat16 --use_peft --gradient_checkpointing false",
        updates=4,
        gpus=2,
        memory_bytes=12 * GiB,
    ),
]

# A lever for speed is pinned, or the clock would decide whether it is tried.
LEVERS = [
    Case(
        name="lever_no_padding",
        script=Source("huggingface/trl", "trl/scripts/sft.py"),
        inputs={"model": "llama", "data": "text"},
        arguments=f"{TRAINER} {BATCH} --dataset_name data --max_length 128 --bf16 false --use_cpu",
        updates=4,
        pins={"padding": "none"},
        memory_bytes=1024 * MiB,
        fits=True,
    ),
    Case(
        name="lever_rebalanced",
        script=Source("huggingface/peft", "examples/sft/train.py"),
        beside={"utils.py": Source("huggingface/peft", "examples/sft/utils.py")},
        inputs={"model": "llama", "data": "text"},
        arguments=f"{TRAINER} --per_device_train_batch_size 8 --gradient_accumulation_steps 4 --dataset_name data"
        " --max_length 128 --bf16 false --use_peft_lora --lora_r 4 --lora_dropout 0",
        updates=4,
        pins={"padding": "rebalanced"},
        memory_bytes=1024 * MiB,
        fits=True,
    ),
    Case(
        name="lever_some_layers",
        script=transformers_example("language-modeling/run_clm.py"),
        inputs={"model": "llama", "data": "text"},
        arguments=f"{TRAINER} {BATCH} {TEXT_FILES} --block_size 128 --do_train",
        updates=4,
        pins={"checkpointing": "every_2"},
        memory_bytes=16 * MiB,
    ),
    Case(
        name="lever_ring",
        script=transformers_example("language-modeling/run_clm.py"),
        inputs={"model": "llama-3.2-1b", "data": "long-text"},
        launcher=TORCHRUN,
        arguments=f"{TRAINER} {TEXT_FILES} --block_size 16384 --do_train --per_device_train_batch_size 1"
        " --gradient_checkpointing --dtype bfloat16 --bf16",
        updates=4,
        pins={"offload": "none"},
        gpus=2,
        memory_bytes=28 * GiB,
        knobs={"sequence_split": 2, "accumulation": 2},
    ),
]

CASES = [*ON_CPU, *AT_FULL_SIZE, *LEVERS, *OTHER_LOOPS]
