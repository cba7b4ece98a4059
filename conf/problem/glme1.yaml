# Example 1 of the six-network paper: square and invertible.
defaults:
  - /zeroing@_global_

_target_: torchznn.MatrixEquation
A:
  - [3 + cos(t), 1 + sin(t)/2, 1 + sin(t)/3, 1 + sin(t)/4]
  - [1 + sin(t)/2, 3 + cos(t), 1 + sin(t)/2, 1 + sin(t)/3]
  - [1 + sin(t)/3, 1 + sin(t)/2, 3 + cos(t), 1 + sin(t)/2]
  - [1 + sin(t)/4, 1 + sin(t)/3, 1 + sin(t)/2, 3 + cos(t)]
B:
  - [7 + cos(t), 6 + sin(2*t)]
  - [5 + sin(t), -4 - sin(t)]
  - [1 + cos(t), -6 + cos(t)]
  - [3 - cos(t), -2 + cos(t)]
C:
  - [5 + cos(t), -3 + sin(t)]
  - [3 + cos(t), 2 + sin(t)]
