# @package _global_
# Constant, ramp and random disturbances against none, one and two integral terms.
defaults:
  - override /model: znn
  - override /problem: inverse

task: papers.zeroing.reject_noise
objective: ramp_double_integral

integral_gain: 40.0
double_integral_gain: 80.0
disturbances:
  constant: 1.0
  ramp: t
  random: {std: 1.0, bandwidth: 2.0, seed: "${seed}"}
