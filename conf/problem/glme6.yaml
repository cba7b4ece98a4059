# Example 6: a tall A and a wide C, both of rank 1.
defaults:
  - /zeroing@_global_

_target_: torchznn.MatrixEquation
A:
  - [1 + sin(t), 1 + sin(t), 1 + sin(t), 1 + sin(t), 1 + sin(t)]
  - [1 + sin(t)/2, 1 + sin(t)/2, 1 + sin(t)/2, 1 + sin(t)/2, 1 + sin(t)/2]
  - [1 + sin(t)/3, 1 + sin(t)/3, 1 + sin(t)/3, 1 + sin(t)/3, 1 + sin(t)/3]
  - [1 + sin(t)/4, 1 + sin(t)/4, 1 + sin(t)/4, 1 + sin(t)/4, 1 + sin(t)/4]
  - [1 + sin(t)/5, 1 + sin(t)/5, 1 + sin(t)/5, 1 + sin(t)/5, 1 + sin(t)/5]
  - [1 + sin(t)/6, 1 + sin(t)/6, 1 + sin(t)/6, 1 + sin(t)/6, 1 + sin(t)/6]
  - [1 + sin(t)/7, 1 + sin(t)/7, 1 + sin(t)/7, 1 + sin(t)/7, 1 + sin(t)/7]
  - [1 + sin(t)/8, 1 + sin(t)/8, 1 + sin(t)/8, 1 + sin(t)/8, 1 + sin(t)/8]
B:
  - [3*(1 + sin(t)), 2*(1 + sin(t)), 5*(1 + sin(t)), 1]
  - [3*(1 + sin(t)/2), 2*(1 + sin(t)/2), 5*(1 + sin(t)/2), 1]
  - [3*(1 + sin(t)/3), 2*(1 + sin(t)/3), 5*(1 + sin(t)/3), 1]
  - [3*(1 + sin(t)/4), 2*(1 + sin(t)/4), 5*(1 + sin(t)/4), 1]
  - [3*(1 + sin(t)/5), 2*(1 + sin(t)/5), 5*(1 + sin(t)/5), 1]
  - [3*(1 + sin(t)/6), 2*(1 + sin(t)/6), 5*(1 + sin(t)/6), 1]
  - [3*(1 + sin(t)/7), 2*(1 + sin(t)/7), 5*(1 + sin(t)/7), 1]
  - [3*(1 + sin(t)/8), 2*(1 + sin(t)/8), 5*(1 + sin(t)/8), 1]
C:
  - [5 + cos(t), -3 + sin(t), -2 + sin(t), -1 + sin(t)]
  - [5 + cos(t), -3 + sin(t), -2 + sin(t), -1 + sin(t)]
  - [5 + cos(t), -3 + sin(t), -2 + sin(t), -1 + sin(t)]
