# @package _global_
# The three-link arm on a circle under GNN, ZNN, NNN and IMRNN.
defaults:
  - override /model: null
  - override /problem: null

task: arm.compare_networks
objective: imrnn_error

lengths: [1.0, 1.0, 1.0]
q0: [0.2617993877991494, 0.2617993877991494, 0.5235987755982988]  # π/12, π/12, π/6
radius: 0.2
duration: 10.0
points: 501
gain: 10.0
feedback: 0.0  # none, so that each network's lag shows in full
networks:  # the arguments of Network; null leaves one out
  gnn: {model: gnn}
  znn_without_derivative: {model: znn, derivative: false}
  nnn: {model: nnn}
  imrnn: {model: imrnn, regularization: 5, power: 2}
  znn: {model: znn}
