# @package _global_
# Example 4.2: a Hopfield network that meets no hypothesis and converges anyway
defaults:
  - override /model: null
  - override /problem: null

task: hopfield.study
objective: converged

hopfield:
  weights: [[2*t, -6*t, t], [t, t^2, -2*t], [8*sqrt(t), 2*t, t^2]]
  thresholds: null
  split: null
  mode: parallel  # or serial
  order: null  # for serial mode: round robin, random, or a list of neurons
  t0: 1
  starts: 16  # random ones, or all states if there are no more
