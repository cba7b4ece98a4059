# @package _global_
# GNN, ZNN, NNN and IMRNN at equal gain, and at equal fastest rate.
defaults:
  - /zeroing
  - override /model: null
  - override /problem: null

task: papers.zeroing.compare_inverse_networks
objective: imrnn_2_3_rate

A: [[1.2, 0.3], [-0.2, 0.9], [0.4, 0.1]]
gain: 1.0
fastest_rate: 10.0
imrnn: [[2, 1], [2, 3], [5, 2]]  # pairs of regularization and power
time:
  stop: 6.0
  points: 601
