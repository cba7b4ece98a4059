# @package _global_
# The Earth-Mars transfer: the optimal reference, an E-TUNI, and predictive control of the true plant.
defaults:
  - override /data: orbit

task: papers.orbit_transfer.transfer
objective: final_error  # from the nominal start, at the longest horizon
checkpoint: null  # a trained model to fly on, in place of training one
horizons: [1, 10, 15, 20]
displacements: [0.02]  # of the first radius, for the starts beside the nominal one

model:
  hidden: 41
fit:
  epochs: 200
controller:  # the arguments of tz.PredictiveController
  _target_: torchznn.control.predictive.PredictiveController
  output_weight: [0, 1, 1, 1]
  move_weight: 1e-4
  bounds: null
  rate_bounds: null
  adaptation: 0.2
  max_iterations: 100
