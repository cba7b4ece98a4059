# What simulate.py and train.py share.
device: auto  # auto, cpu, cuda, cuda:1, ...
seed: 0

hydra:
  job:
    chdir: false
  run:
    dir: logs/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: logs/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
