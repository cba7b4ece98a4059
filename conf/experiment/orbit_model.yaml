# @package _global_
# The E-TUNI of the orbit transfer, with the paper's 41 neurons.
defaults:
  - override /data: orbit

model:
  hidden: 41
fit:
  epochs: 200
