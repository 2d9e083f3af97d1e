"""The data that the jobs train on, each set laid out as its script expects."""

import json
import pickle
import random
from pathlib import Path

import numpy
from PIL import Image

from examples.reference.prepare import TEXT, write_rows

PIXELS = 32
ROWS = 256
WIKITEXT_CARD = """\
---
configs:
- config_name: wikitext-2-v1
  data_files: train.jsonl
---
"""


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


def write_wikitext(folder: Path) -> None:
    write_rows(folder / "wikitext" / "train.jsonl", [{"text": passage(256, 600)} for _ in range(4 * ROWS)])
    (folder / "wikitext" / "README.md").write_text(WIKITEXT_CARD)


def write_instructions(folder: Path) -> None:
    for split, rows in {"train": 2 * ROWS, "val": 16}.items():
        records = [{"instruction": passage(40, 80), "output": passage(200, 400)} for _ in range(rows)]
        write_rows(folder / "instructions" / f"{split}.jsonl", records)


def write_imagenet(folder: Path) -> None:
    for split, rows in {"train": 8 * ROWS, "val": ROWS // 2}.items():
        for row in range(rows):
            write_image(folder / "imagenet" / split / f"class-{row % 8}" / f"{row}.png")


def write_cifar(folder: Path) -> None:
    def batch(rows: int) -> dict:
        pixels = numpy.frombuffer(random.randbytes(rows * 3 * 32 * 32), numpy.uint8)
        return {"data": pixels.reshape(rows, -1), "labels": [row % 10 for row in range(rows)]}

    files = {f"data_batch_{number}": batch(64) for number in range(1, 6)}
    files |= {"test_batch": batch(20), "batches.meta": {"label_names": list("0123456789")}}
    (folder / "cifar").mkdir()
    for name, content in files.items():
        (folder / "cifar" / name).write_bytes(pickle.dumps(content))
