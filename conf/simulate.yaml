defaults:
  - common
  - _self_
  - model: gznn
  - problem: glme1
  - activation: null
  - law: null
  - noise: null
  - experiment: null

task: zeroing.solve  # a function in torchznn.experiments.tasks; the schema of its settings stands beside it
objective: residual  # the metric that a sweeper gets

hydra:
  job:
    name: simulate
