# @package _global_
# Synchronise and certify your own Clifford-valued network: give network.path=mine.yaml (or .json, .npz, .mat).
defaults:
  - override /model: null
  - override /problem: null

task: clifford.synchronize
objective: final_error

network:
  path: ???  # a setting added here, such as +network.k1=12, replaces the file's

control: true  # false sets all four gains to 0
rate: null  # a rate of decay to design the gains for, in place of the given ones
duration: 10.0
spacing: null  # between outputs inside intervals; a thousandth of the duration by default
rtol: null
atol: null
