"""Writes the models and data that the jobs train on, and downloads nothing:  python -m tests.outside.inputs DIR"""

import sys
from pathlib import Path

import transformers

from tests.outside import data, models

WRITERS = (
    models.write_models,
    data.write_text,
    data.write_images,
    data.write_wikitext,
    data.write_instructions,
    data.write_imagenet,
    data.write_cifar,
)

if __name__ == "__main__":
    transformers.set_seed(0)
    for write in WRITERS:
        write(Path(sys.argv[1]))
