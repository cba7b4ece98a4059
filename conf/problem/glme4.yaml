# Example 4: square A and C of rank 1.
defaults:
  - /zeroing@_global_

_target_: torchznn.MatrixEquation
A:
  - [1 + sin(t), 1 + sin(t), 1 + sin(t), 1 + sin(t)]
  - [1 + sin(t)/2, 1 + sin(t)/2, 1 + sin(t)/2, 1 + sin(t)/2]
  - [1 + sin(t)/3, 1 + sin(t)/3, 1 + sin(t)/3, 1 + sin(t)/3]
  - [1 + sin(t)/4, 1 + sin(t)/4, 1 + sin(t)/4, 1 + sin(t)/4]
B:
  - [3*(1 + sin(t)), 2*(1 + sin(t))]
  - [3*(1 + sin(t)/2), 2*(1 + sin(t)/2)]
  - [3*(1 + sin(t)/3), 2*(1 + sin(t)/3)]
  - [3*(1 + sin(t)/4), 2*(1 + sin(t)/4)]
C:
  - [5 + cos(t), -3 + sin(t)]
  - [5 + cos(t), -3 + sin(t)]
