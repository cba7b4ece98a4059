# @package _global_
# An E-TUNI follows y' = y^2 up to a point short of its pole.
defaults:
  - override /data: null

task: papers.etuni.pole
objective: relative_error
dt: 0.02
samples: 400
box: [-3.0, 10.0]
starts: [-2.0, -1.0, 0.5, 1.0, 2.0]
duration: 2.5
model:
  hidden: 10
fit:
  epochs: 1000
