# @package _global_
defaults:
  - override /model: null
  - override /problem: null

task: toy_tasks.decay
objective: residual
rate: 1.0
samples: 5
draw: false
plant:
  note: none
