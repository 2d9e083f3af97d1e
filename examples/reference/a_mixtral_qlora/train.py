"""Stands in for src/train.py, which is in LLaMA-Factory's repository and not in its package."""

from llamafactory.train.tuner import run_exp

if __name__ == "__main__":
    run_exp()
