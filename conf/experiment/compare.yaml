# @package _global_
# Models by noises by starts: a paper's table and figure.
defaults:
  - override /model: null
  - override /problem: inverse

task: comparison.compare
objective: least_steady_error

gain: 10.0  # of every model that gives none
# Each is an option of model=, or a section with one and any of: name, activation, law, the model's own arguments,
# and dt and formula, which make it discrete. An activation or a law is an option's name, or a section with its
# `option` or a `_target_`, and its arguments.
models:
  - gnn
  - znn
  - {name: Integral ZNN, model: znn, integral_gain: 25.0}
  - {name: Harmonic ZNN, model: znn, law: {option: harmonic, frequencies: [0.0, 2.0]}}
# Each is null, a number, a formula, nested lists of those, or the arguments of tz.RandomNoise.
noises: [null, 1.0, sin(2*t), {std: 0.5, bandwidth: 1.0}]
starts: 20  # drawn around `start`; 0 takes `start` itself
spread: 1.0  # their standard deviation
threshold: 1e-3
measure: residual  # or distance, or error
match_rate: null  # gives each model the gain at which its fastest mode has this rate
