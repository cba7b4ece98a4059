# Example 5: a tall A of rank 1 and a wide C of full rank.
defaults:
  - /zeroing@_global_

_target_: torchznn.MatrixEquation
A:
  - [6 - cos(pi*t), 2*(6 - cos(pi*t))]
  - [-5 - cos(pi*t), 2*(-5 - cos(pi*t))]
  - [1 + sin(pi*t), 2*(1 + sin(pi*t))]
  - [2 + sin(t), 2*(2 + sin(t))]
  - [-2 + sin(t), 2*(-2 + sin(t))]
B:
  - [5*(6 - cos(pi*t)), 4*(6 - cos(pi*t)), 1, 1, 1, 1]
  - [5*(-5 - cos(pi*t)), 4*(-5 - cos(pi*t)), 1, 1, 1, 1]
  - [5*(1 + sin(pi*t)), 4*(1 + sin(pi*t)), 1, 1, 1, 1]
  - [5*(2 + sin(t)), 4*(2 + sin(t)), 1, 1, 1, 1]
  - [5*(-2 + sin(t)), 4*(-2 + sin(t)), 1, 1, 1, 1]
C:
  - [5 + sin(t), -3 + sin(t), -2 + sin(t), -1 + sin(t), 2 + sin(t), -3 + sin(t)]
  - [8 + sin(t), -4 + sin(t), -2 + sin(t), 7 + sin(t), 2 + sin(t), -3 + sin(t)]
  - [5 + sin(t), 7 + sin(t), 3 + sin(t), 2 + sin(t), -3 + sin(t), 2 + sin(t)]
