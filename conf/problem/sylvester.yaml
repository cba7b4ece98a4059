# AX + XB = C; use model=znn or gnn.
defaults:
  - /zeroing@_global_

_target_: torchznn.Sylvester
A:
  - [3 + cos(t), sin(t)]
  - [-sin(t), 3 + cos(t)]
B:
  - [2, sin(2*t)]
  - [0, 1 + cos(t)/2]
C:
  - [sin(t), cos(t)]
  - [-cos(t), 1]
