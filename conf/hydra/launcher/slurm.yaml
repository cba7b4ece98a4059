# One SLURM array task for each job. Set your site's values on the command line: hydra.launcher.partition=gpu
defaults:
  - submitit_slurm

partition: null
account: null
timeout_min: 60
cpus_per_task: 2
mem_gb: 8
gpus_per_node: null  # 1 for a GPU; device=cuda always uses it, and device=auto for large work
tasks_per_node: 1  # under DDP, as many as trainer.devices
nodes: 1  # under DDP, as many as trainer.num_nodes
array_parallelism: 64  # jobs that run at once
