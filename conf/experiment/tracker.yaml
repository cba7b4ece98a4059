# @package _global_
# Predict each sample's solution from those before it: give path=samples.npz (or .mat) with t, A, and perhaps B and C.
defaults:
  - override /model: null
  - override /problem: null

task: tracker.track
objective: error

path: ???
order: 4
gain: null  # 1/dt; lower it to average noise
