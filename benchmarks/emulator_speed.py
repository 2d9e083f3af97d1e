"""The emulator's step time against published A100 runs:  python -m benchmarks.emulator_speed RUNS_CSV

It replays every finished Mistral-7B full and LoRA row, and reads the card's simulated clock, so the speed of this
machine has no part in the result. It fails if a row is off by over 25%, or if two rows of one source that differ by
over 10% come out in the wrong order. Sources differ in library versions, so pairs across them are only reported.
"""

import argparse
import csv
import itertools
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for when it is started by its path

from tests.emulator.cards import emulated_cards
from tests.emulator.job import measure
from tests.emulator.models import write_model

MAX_ERROR = 0.25
CLEAR_GAP = 1.10


def read_rows(path: Path) -> list[dict]:
    with path.open() as file:
        return [
            row
            for row in csv.DictReader(file)
            if row["model"] == "mistralai/Mistral-7B-v0.1" and row["method"] in ("full", "lora")
            if row["outcome"] == "ok"
        ]


def job_options(row: dict) -> tuple[str, ...]:
    switches = {
        "--layout=fsdp1": row["strategy"] == "fsdp_full",
        "--lora": row["method"] == "lora",
        "--checkpointing": row["gradient_checkpointing"] == "true",
        "--autocast": row["mixed_precision"] == "bf16",
        "--liger": row["fused_loss"] == "liger_flce",
    }
    return (f"--seq-len={row['seq_len']}", *(name for name, on in switches.items() if on))


def replay(rows: list[dict], model: Path) -> None:
    """Adds "measured" and "emulated" speeds to each row. Rows that differ only in micro-batch share a launch."""
    launches = defaultdict(list)
    for row in rows:
        launches[int(row["num_gpus"]), job_options(row)].append(row)
    print("| Row | Job | Cards | Micro-batch | Measured s | Emulated s | Error |\n|---|---|---|---|---|---|---|")
    for (count, options), group in launches.items():
        # Roomy cards: only time is compared, and one launch fragments its memory over several micro-batches.
        with emulated_cards(count, gib=160) as cards:
            results = measure(cards, model, *options, "--micro-batch", *(row["micro_batch"] for row in group))
        for row, result in zip(group, results, strict=True):
            tokens = int(row["micro_batch"]) * int(row["seq_len"])
            row["measured"], row["emulated"] = float(row["tokens_per_s_per_gpu"]), tokens / result["step_seconds"]
            row["error"] = row["measured"] / row["emulated"] - 1
            print(
                f"| {row['row_id']} | {row['method']} | {count} | {row['micro_batch']} "
                f"| {tokens / row['measured']:.2f} | {result['step_seconds']:.2f} | {row['error']:+.1%} |",
                flush=True,
            )


def check_order(label: str, pairs: list[tuple[dict, dict]]) -> bool:
    wrong = [(fast, slow) for fast, slow in pairs if fast["emulated"] <= slow["emulated"]]
    print(f"Pairs {label} in the measured order: {len(pairs) - len(wrong)} of {len(pairs)}")
    for fast, slow in wrong:
        print(f"  {fast['row_id']} should be faster than {slow['row_id']}")
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs_csv", type=Path)
    rows = read_rows(parser.parse_args().runs_csv)
    with tempfile.TemporaryDirectory() as folder:
        # The window is as long as these sequences. Without it SDPA picks its flash kernel, as the runs used.
        replay(rows, write_model("mistral-7b", Path(folder), sliding_window=None))

    errors = [abs(row["error"]) for row in rows]
    print(f"\nStep time over {len(rows)} rows: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")
    pairs = [(a, b) for a, b in itertools.permutations(rows, 2) if a["measured"] > CLEAR_GAP * b["measured"]]
    ordered = check_order("of one source", [(a, b) for a, b in pairs if a["source"] == b["source"]])
    check_order("across sources", [(a, b) for a, b in pairs if a["source"] != b["source"]])
    return 0 if ordered and max(errors) <= MAX_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
