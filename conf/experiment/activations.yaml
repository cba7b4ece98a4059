# @package _global_
# How fast each activation brings the error down, beside its settling-time bound.
defaults:
  - override /model: znn
  - override /problem: inverse

task: papers.zeroing.compare_activations
objective: linear_settling_time

activations: [linear, power, bipolar_sigmoid, hyperbolic_sine, power_sigmoid,
              sign_power, sign_bi_power, tunable, fixed_time, predefined_time]
model:
  gain: 5.0
time:
  stop: 4.0
  points: 801
