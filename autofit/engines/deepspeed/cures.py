"""The lines of a DeepSpeed config that `explain` advises."""

SHARD_WEIGHTS = '"stage": 3'
OFFLOAD_OPTIMIZER = '"offload_optimizer": {"device": "cpu"}'
