"""Keeps a job's tasks in step. SLURM starts them and the launchers' own rendezvous joins their ranks.

One autofit runs in each task. Task 0 leads: it alone searches, writes the result folder and talks. The others follow.
`seat` says which this one is. They find each other through a file in the result folder (`meeting`), and then talk
over a `channel` that only holders of that file's key can use. `team` is the leader's side and `follower` the other.

A command that would start the tasks itself is made to start autofit in each: `wrappers` for srun and its like, and
`spread` for a DeepSpeed hostfile. `templates` fills in sbatch scripts. Imports `store`, `trial` and all below them.
"""
