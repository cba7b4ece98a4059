# @package _global_
# The settings that come with every problem.
start: first  # first (the problem's default), second (each row is 1, 2, ..., k), zeros, or nested lists
dtype: float64  # or float32
time:
  start: null  # 0, or the first sample
  stop: null  # 10, or the last sample
  points: 201
solver:  # the arguments of tz.solve
  method: auto
  rtol: null
  atol: null
  step_size: null
  max_steps: 100000
