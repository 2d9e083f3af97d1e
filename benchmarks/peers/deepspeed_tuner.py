"""`deepspeed --autotuning tune`, without its clean-up, which kills processes by name through pdsh."""

from deepspeed.autotuning import scheduler
from deepspeed.launcher import runner

if __name__ == "__main__":
    scheduler.clean_up = lambda *_: None
    runner.main()
