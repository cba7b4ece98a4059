# Example 3: A is 10 x 6 and C is 2 x 4, both of full rank.
defaults:
  - /zeroing@_global_

_target_: torchznn.MatrixEquation
A:
  - [3 + cos(t), 1 + sin(t)/2, 1 + sin(t)/3, 1 + sin(t)/4, 1 + sin(t)/5, 1 + sin(t)/6]
  - [1 + sin(t)/2, 3 + cos(t), 1 + sin(t)/2, 1 + sin(t)/3, 1 + sin(t)/4, 1 + sin(t)/5]
  - [1 + sin(t)/3, 1 + sin(t)/2, 3 + cos(t), 1 + sin(t)/2, 1 + sin(t)/3, 1 + sin(t)/4]
  - [1 + sin(t)/4, 1 + sin(t)/3, 1 + sin(t)/2, 3 + cos(t), 1 + sin(t)/2, 1 + sin(t)/3]
  - [1 + sin(t)/5, 1 + sin(t)/4, 1 + sin(t)/3, 1 + sin(t)/2, 3 + cos(t), 1 + sin(t)/2]
  - [1 + sin(t)/6, 1 + sin(t)/5, 1 + sin(t)/4, 1 + sin(t)/3, 1 + sin(t)/2, 3 + cos(t)]
  - [1 + sin(t)/7, 1 + sin(t)/6, 1 + sin(t)/5, 1 + sin(t)/4, 1 + sin(t)/3, 1 + sin(t)/2]
  - [1 + sin(t)/8, 1 + sin(t)/7, 1 + sin(t)/6, 1 + sin(t)/5, 1 + sin(t)/4, 1 + sin(t)/3]
  - [1 + sin(t)/9, 1 + sin(t)/8, 1 + sin(t)/7, 1 + sin(t)/6, 1 + sin(t)/5, 1 + sin(t)/4]
  - [1 + sin(t)/10, 1 + sin(t)/9, 1 + sin(t)/8, 1 + sin(t)/7, 1 + sin(t)/6, 1 + sin(t)/5]
B:
  - [1 + sin(t), sin(t), sin(t), sin(t)]
  - [sin(t), 2 + sin(t), sin(t), sin(t)]
  - [sin(t), sin(t), 3 + sin(t), sin(t)]
  - [sin(t), sin(t), sin(t), 4 + sin(t)]
  - [1 + sin(t), 1 + sin(t), 1 + sin(t), 1 + sin(t)]
  - [1 + sin(t), 1 + sin(t), 1 + sin(t), 1 + sin(t)]
  - [1 + sin(t), 1 + sin(t), 1 + sin(t), 1 + sin(t)]
  - [1 + sin(t), 1 + sin(t), 1 + sin(t), 1 + sin(t)]
  - [2 + sin(t), 2 + sin(t), 2 + sin(t), 2 + sin(t)]
  - [2 + sin(t), 2 + sin(t), 2 + sin(t), 2 + sin(t)]
C:
  - [5 + cos(t), -3 + sin(t), -2 + sin(t), -1 + sin(t)]
  - [3 + cos(t), 2 + sin(t), 3 + sin(t), 4 + sin(t)]
