"""Writes a reference job's inputs into the working folder: a small model with random weights, and data.

    python ../prepare.py mixtral|mistral|qwen2|mllama [--longest TOKENS]

Nothing is downloaded. The text is the documentation that ships with Python, and each byte is one token.
"""

import argparse
import json
import random
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

TEXT = " ".join(" ".join(topics.values()).encode("ascii", "ignore").decode().split())
SPECIAL = ["<s>", "</s>", "<pad>", "<|image|>"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
SHAPE = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "max_position_embeddings": 65536,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
SMALL = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3}
VISION = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_global_layers": 1,
    "attention_heads": 4,
    "intermediate_layers_indices": [0],
    "vision_output_dim": 512,
    "image_size": 112,
}


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    alphabet = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=TEMPLATE
    )


def write_model(kind: str, shape: dict, folder: Path) -> None:
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    if kind == "mllama":
        text = {**shape, "cross_attention_layers": [1]}
        config = transformers.MllamaConfig(vision_config=VISION, text_config=text, image_token_index=3)
        model = transformers.MllamaForConditionalGeneration(config)
        images = transformers.MllamaImageProcessor(size={"height": 112, "width": 112})
        transformers.MllamaProcessor(images, tokenizer, chat_template=TEMPLATE).save_pretrained(folder)
    else:
        experts = {"num_local_experts": 4, "intermediate_size": 1024} if kind == "mixtral" else {}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **shape | experts)
        )
    model.to(torch.float16 if kind == "mixtral" else torch.bfloat16).save_pretrained(folder)


def write_rows(path: Path, rows: list[dict]) -> None:
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_data(longest: int, count: int, with_images: bool) -> None:
    """Most records are short, and one in twenty is about as long as the longest."""
    draw = random.Random(0)

    def passage(length: int) -> str:
        start = draw.randrange(len(TEXT) - length)
        return TEXT[start : start + length]

    lengths = [
        longest - 80 - row if row % 20 == 7 else draw.randint(longest // 16, longest // 4) for row in range(count)
    ]
    rows = [{"instruction": passage(32), "output": passage(n), "rejected": passage(n // 2)} for n in lengths]
    write_rows(Path("data/records.jsonl"), rows)
    write_rows(Path("data/text/train.jsonl"), [{"text": row["output"]} for row in rows])
    pairs = [{"prompt": row["instruction"], "chosen": row["output"], "rejected": row["rejected"]} for row in rows]
    write_rows(Path("data/pairs/train.jsonl"), pairs)
    plain = {"file_name": "records.jsonl", "columns": {"prompt": "instruction", "response": "output"}}
    ranked = {
        **plain,
        "ranking": True,
        "columns": {"prompt": "instruction", "chosen": "output", "rejected": "rejected"},
    }
    listed = {"records": plain, "more_records": plain, "pairs": ranked}
    if with_images:
        write_pictures(rows, draw)
        columns = {"prompt": "question", "response": "answer", "images": "images"}
        listed["pictures"] = {"file_name": "pictures.jsonl", "columns": columns}
    Path("data/dataset_info.json").write_text(json.dumps(listed, indent=1))  # LLaMA-Factory's index


def write_pictures(rows: list[dict], draw: random.Random) -> None:
    from PIL import Image

    Path("data/images").mkdir(exist_ok=True)
    pictures = []
    for number, row in enumerate(rows):
        path = f"data/images/{number}.png"
        Image.new("RGB", (draw.randint(50, 220), draw.randint(50, 220)), number).save(path)
        chat = [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["output"]}]
        question = f"<image>{row['instruction']}"
        pictures.append({"question": question, "answer": row["output"], "images": [path], "messages": chat})
    write_rows(Path("data/pictures.jsonl"), pictures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["mixtral", "mistral", "qwen2", "mllama"])
    parser.add_argument("--longest", type=int, default=8192, help="tokens in the longest record")
    parser.add_argument("--records", type=int, default=40)
    parser.add_argument("--small", action="store_true", help="a fifth of the weights")
    arguments = parser.parse_args()
    transformers.set_seed(0)
    write_model(arguments.kind, SHAPE | (SMALL if arguments.small else {}), Path("model"))
    write_data(arguments.longest, arguments.records, with_images=arguments.kind == "mllama")
