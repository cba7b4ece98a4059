# @package _global_
# Example 4.3: the weights of Example 4.1 plus a column-dominant matrix
defaults:
  - override /model: null
  - override /problem: null

task: hopfield.study
objective: converged

hopfield:
  weights: [[5*t, 2*t, 2*t], [3*t, 8*t, -4*t], [0, 3*t, 6*t]]
  thresholds: null
  split:
    - [[2*t, -t, t], [t, 3*t, -2*t], [t, 2*t, 3*t]]
    - [[3*t, 3*t, t], [2*t, 5*t, -2*t], [-t, t, 3*t]]
    - null
  mode: parallel  # or serial
  order: null  # for serial mode: round robin, random, or a list of neurons
  t0: 1
  starts: 16  # random ones, or all states if there are no more
