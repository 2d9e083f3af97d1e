"""Writes the models and data that the jobs train on:  python -m tests.outside.inputs DIR

Nothing is downloaded. Weights are random, no model has dropout, and each byte of text is one token.
"""

import json
import random
import sys
from pathlib import Path

import diffusers
import numpy
import tokenizers
import transformers
from PIL import Image

from examples.reference.prepare import TEXT, make_tokenizer, write_rows
from tests.emulator.models import write_model

# Deep and narrow, so that activations outweigh the weights and checkpointing saves most of them.
LAYERS = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2}
TOKENS = {"vocab_size": 264, "max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
# GELU goes through oneDNN, whose many small allocations make the counting of tensors slow.
RELU = {"hidden_act": "relu"}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
PIXELS = 32
VISION = {**LAYERS, "image_size": PIXELS, "patch_size": 4}
ROWS = 256


def write_models(folder: Path) -> None:
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    square = {"height": PIXELS, "width": PIXELS}
    llama = transformers.LlamaConfig(**LAYERS, **TOKENS)
    bert = transformers.BertConfig(**LAYERS, **TOKENS, **RELU, **NO_DROPOUT)
    modernbert = transformers.ModernBertConfig(
        **LAYERS, **TOKENS, cls_token_id=0, sep_token_id=1, hidden_activation="relu", classifier_activation="relu"
    )
    vit = transformers.ViTConfig(**VISION, **RELU, **NO_DROPOUT)
    clip = transformers.CLIPConfig(text_config=LAYERS | TOKENS, vision_config=VISION, projection_dim=32)
    parts = {
        "llama": [transformers.LlamaForCausalLM(llama), tokenizer],
        "bert": [transformers.BertModel(bert), tokenizer],
        "modernbert": [transformers.ModernBertForMaskedLM(modernbert), tokenizer],
        "vit": [transformers.ViTModel(vit), transformers.ViTImageProcessor(size=square)],
        "clip": [transformers.CLIPModel(clip), transformers.CLIPImageProcessor(crop_size=square), tokenizer],
        "stable-diffusion": [stable_diffusion()],
        "llama-3.2-1b": [tokenizer],
    }
    write_model("llama-3.2-1b", folder / "llama-3.2-1b")
    for name, saved in parts.items():
        for part in saved:
            part.save_pretrained(folder / name)


def stable_diffusion() -> diffusers.StableDiffusionPipeline:
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    vocabulary = {word: index for index, word in enumerate(words)}
    text = LAYERS | TOKENS | {"vocab_size": len(words), "num_hidden_layers": 1}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16),
        unet=diffusers.UNet2DConditionModel(
            block_out_channels=[16, 16],
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            layers_per_block=1,
            cross_attention_dim=32,
            attention_head_dim=2,
            norm_num_groups=4,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def passage(shortest: int, longest: int) -> str:
    start = random.randrange(len(TEXT) - longest)
    return TEXT[start : start + random.randint(shortest, longest)]


def write_text(folder: Path) -> None:
    for split, rows in {"train": ROWS, "test": 8}.items():
        write_rows(folder / "text" / f"{split}.json", [{"text": passage(96, 128)} for _ in range(rows)])
        write_rows(folder / "long-text" / f"{split}.json", [{"text": passage(1024, 1100)} for _ in range(rows // 4)])
        labelled = [{"sentence": passage(40, 128), "label": row % 2} for row in range(rows)]
        write_rows(folder / "labelled-text" / f"{split}.json", labelled)
    (folder / "text" / "lines.txt").write_text("".join(passage(40, 60) + "\n" for _ in range(2 * ROWS)))
    (folder / "tokens").mkdir()
    for split in ("train", "val"):
        numpy.frombuffer(TEXT[:20000].encode(), numpy.uint8).astype(numpy.uint16).tofile(folder / f"tokens/{split}.bin")


def write_image(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = Image.frombytes("RGB", (4, 4), random.randbytes(48))
    coarse.resize((PIXELS, PIXELS)).save(path)


def write_images(folder: Path) -> None:
    captions = {f"{row}.png": passage(20, 40) for row in range(ROWS)}
    for row, name in enumerate(captions):
        write_image(folder / "labelled-images" / ("cat", "dog")[row % 2] / name)
        write_image(folder / "captioned-images" / name)
        write_image(folder / "pairs" / name)
    metadata = [{"file_name": name, "text": text} for name, text in captions.items()]
    write_rows(folder / "captioned-images" / "metadata.jsonl", metadata)
    pairs = [{"image": f"data/{name}", "caption": text} for name, text in captions.items()]
    (folder / "pairs" / "train.json").write_text(json.dumps(pairs))


if __name__ == "__main__":
    transformers.set_seed(0)
    for write in (write_models, write_text, write_images):
        write(Path(sys.argv[1]))
