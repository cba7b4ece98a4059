# @package _global_
# The pendulum at dt 10, 1, 0.1 and 0.01, at the samples and between them.
defaults:
  - override /data: pendulum

task: papers.etuni.pendulum
objective: worst_test_mse
steps: [10.0, 1.0, 0.1, 0.01]
fit:
  approach: direct
  epochs: 1000
