# @package _global_
# Learn a stirred-tank reactor from a noisy log of two of its four states, and control it under a temperature limit.
defaults:
  - override /data: null

task: reactor.control
objective: tracking_rmse
checkpoint: null  # a trained model to control with, in place of training one
rows: 2000  # of the log, 18 s apart
measurement_noise: [0.005, 0.1]  # standard deviations: the product in mol/l, the temperature in K

product: [0.8, 1.0, 0.7, 0.9]  # set points, in mol/l
hold: 60  # the samples that each holds for
feed_temperature: [130, 134, 127]  # the measured disturbance, in °C; these share the run equally
limit: 133.0  # on the temperature, in °C
margin: 0.4  # the controller keeps this far below, for noise and for the model's error
cooling: 1.0  # the share of its power that the cooler has in the run; 0.4 breaks the limit

controller:  # the arguments of tz.PredictiveController
  _target_: torchznn.control.predictive.PredictiveController
  horizon: 30
  measured: [2]
  output_weight: [1, 0]
  move_weight: null
  input_weight: [0, 2e-12]  # cooling costs, so the tank runs as hot as it may
  bounds: [[5, -8500], [35, 0]]
  rate_bounds: null
  adaptation: null
  blocks: null
