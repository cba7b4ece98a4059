defaults:
  - common
  - _self_
  - model: null
  - problem: null
  - experiment: null

task: zeroing.solve  # a function in torchznn.experiments
objective: residual  # the metric that a sweeper gets

hydra:
  job:
    name: simulate
