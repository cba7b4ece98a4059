# What simulate.py and train.py share.
device: auto  # cpu, cuda, cuda:1, ...; auto takes a GPU for work that is large enough to gain
seed: 0

hydra:
  job:
    chdir: false
  run:
    dir: logs/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: logs/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${job_folder:${hydra.job.num},${hydra.overrides.task}}  # 3_dznn_gain-100: TensorBoard's name for the job
  callbacks:
    run:
      _target_: torchznn.experiments.runtime.startup.SingleRun
    sweep:
      _target_: torchznn.experiments.sweeps.callback.Sweep
  hydra_logging:
    formatters:
      simple:
        format: "%(message)s"
  job_logging:
    formatters:
      simple:
        format: "%(levelname)s: %(message)s"
    root:
      level: WARNING
    handlers:
      console:
        stream: ext://sys.stderr
      file:
        delay: true
  help:
    template: |-
      ${overview:${hydra.job.name}}

      Settings, with the choices that you gave (change any as key=value):

      $CONFIG
      --cfg job prints the settings alone, and --hydra-help lists Hydra's flags and launchers.
