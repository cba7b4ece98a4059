# @package _global_
# E-TUNI, NARMAX, RKNN, ABNN and PCNN side by side, at the trained dt and at another.
defaults:
  - override /data: pendulum
  - override /model: null

task: papers.etuni.integrators
objective: etuni/rmse
hidden: 20
other_dt: 0.05
data:
  steps: 4
  samples: 200
fit:
  windows: [1]
  epochs: 200
