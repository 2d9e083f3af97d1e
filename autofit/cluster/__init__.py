"""Keeps a job's tasks in step. SLURM starts them and the launchers' own rendezvous joins their ranks.

One autofit runs in each task, and `identity` says which. Task 0 is the `leader`: it alone searches, writes the result
folder and talks. Each other is a `follower`. They find each other through a file in the result folder (`discovery`),
and then send `messages` over a `channel` that only holders of that file's key can use. `assembly` checks that they make
one job. For each launch, a follower renders the leader's config from its own command.

A command that would start the tasks itself is made to start autofit in each: `wrappers` for srun and its like, and
`spread` for a DeepSpeed hostfile. `templates` fills in sbatch scripts, with what `batch/` has worked out.
"""
