defaults:
  - common
  - _self_
  - data: pendulum
  - model: auto
  - trainer: default
  - experiment: null

task: learning.train  # a function in torchznn.experiments.tasks; the schema of its settings stands beside it
objective: rmse  # the metric that a sweeper gets: on validation data where given, else on the training data
resume: null  # the last.ckpt of a run with the same settings

fit:  # the arguments of tz.fit; null takes its default
  optimizer: lm  # lm, ekf or adam
  approach: indirect  # or direct
  windows: null  # the window length of each stage, as [1,4,16]
  epochs: null
  members: null
  rows: 12000
  regularize: true
  tolerance: null
  patience: null
  learning_rate: null
  batch_size: null
  keep_glitches: false

# Add your own as +callbacks.NAME._target_=module.Class, and drop one with ~callbacks.NAME.
# An entry with _partial_ is called with the run.
callbacks:
  checkpoint:
    _target_: torchznn.experiments.runtime.callbacks.LastCheckpoint
    _partial_: true
    period: 10.0  # seconds between two writes of last.ckpt
  progress:
    _target_: torchznn.experiments.runtime.callbacks.Progress
    _partial_: true
    description: Training
loggers:
  tensorboard:
    _target_: torchznn.experiments.runtime.callbacks.Curves
    _partial_: true

hydra:
  job:
    name: train
