# @package _global_
# Certify, run and map your own Hopfield weights: hopfield.path=FILE
defaults:
  - override /model: null
  - override /problem: null

task: hopfield.study
objective: converged

hopfield:
  path: null  # a matrix as text, .npy, .npz or .mat; or YAML with weights and thresholds
  name: null  # which array of an .npz or .mat file
  weights: null
  thresholds: null  # these replace the file's
  split: null
  mode: parallel  # or serial
  order: null  # for serial mode: round robin, random, or a list of neurons
  t0: 0
  starts: 16  # random ones, or all states if there are no more
