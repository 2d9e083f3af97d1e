"""The models that the jobs start from. Weights are random, none has dropout, and each byte of text is one token."""

from pathlib import Path

import diffusers
import litgpt
import tokenizers
import torch
import transformers
from litgpt.utils import save_config
from torch._subclasses import FakeTensorMode

from examples.reference.prepare import make_tokenizer
from tests.emulator.models import write_model
from tests.outside.data import PIXELS

# Deep and narrow, so that activations outweigh the weights and checkpointing saves most of them.
LAYERS = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2}
TOKENS = {"vocab_size": 264, "max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
# GELU goes through oneDNN, whose many small allocations make the counting of tensors slow.
RELU = {"hidden_act": "relu"}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
VISION = {**LAYERS, "image_size": PIXELS, "patch_size": 4}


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
        "litgpt-llama-3.2-1b": [tokenizer],
        "roberta-tokenizer": [roberta_tokenizer()],
    }
    write_model("llama-3.2-1b", folder / "llama-3.2-1b")
    write_litgpt_model("Llama-3.2-1B", folder / "litgpt-llama-3.2-1b")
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


def roberta_tokenizer() -> transformers.RobertaTokenizer:
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    return transformers.RobertaTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])


def write_litgpt_model(name: str, folder: Path) -> None:
    """Its weights are holes in the file, which read as zeros."""
    config = litgpt.Config.from_name(name)
    folder.mkdir()
    save_config(config, folder)
    with torch.device("meta"):
        shapes = {key: weight.shape for key, weight in litgpt.GPT(config).state_dict().items()}
    with FakeTensorMode():
        weights = {key: torch.empty(shape, dtype=torch.bfloat16) for key, shape in shapes.items()}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(weights, folder / "lit_model.pth")
