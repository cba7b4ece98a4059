# Example 2: a tall A and a wide C of full rank.
defaults:
  - /zeroing@_global_

_target_: torchznn.MatrixEquation
A:
  - [6 - cos(pi*t), 5 - cos(pi*t)]
  - [-3 - cos(pi*t), -8 - cos(pi*t)]
  - [1 - cos(pi*t), 2 - cos(pi*t)]
B:
  - [2*(6 - cos(pi*t)), 3*(5 - cos(pi*t)), -3*(5 - cos(pi*t)), -2*(6 - cos(pi*t))]
  - [2*(-3 - cos(pi*t)), 3*(-8 - cos(pi*t)), -3*(-8 - cos(pi*t)), -2*(-3 - cos(pi*t))]
  - [2*(1 - cos(pi*t)), 3*(2 - cos(pi*t)), -3*(2 - cos(pi*t)), -2*(1 - cos(pi*t))]
C:
  - [5 + cos(t), -3 + sin(t), -2 + sin(t), -1 + sin(t)]
  - [3 + cos(t), 2 + sin(t), 3 + sin(t), 4 + sin(t)]
  - [5 + cos(t), 7 + sin(t), 3 + sin(t), 2 + sin(t)]
