# @package _global_
# Example 4.1: strongly nonnegative definite Hopfield weights that grow with time
defaults:
  - override /model: null
  - override /problem: null

task: hopfield.study
objective: converged

hopfield:
  weights: [[2*t, -t, t], [t, 3*t, -2*t], [t, 2*t, 3*t]]
  thresholds: null
  split: null
  mode: parallel  # or serial
  order: null  # for serial mode: round robin, random, or a list of neurons
  t0: 1
  starts: 16  # random ones, or all states if there are no more
