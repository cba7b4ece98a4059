# Damped least squares through a singular point at t = 5.
defaults:
  - /zeroing@_global_

_target_: torchznn.DampedLeastSquares
A:
  - [1, 0]
  - [0, (t - 5)/5]
B: [sin(t), 1]
damping: 0.01
