# @package _global_
# Hopfield recall against load, for the Hebb, Storkey and projection rules
defaults:
  - override /model: null
  - override /problem: null

task: hopfield.capacity
objective: capacity

hopfield:
  neurons: 256
  loads: [0.05, 0.1, 0.125, 0.15, 0.175, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6]
  rules: [hebb, storkey, projection]
  noise: 0.1
  trials: 3
