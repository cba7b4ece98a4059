# A quadratic program with an equality and bounds; use model=znn or gnn.
defaults:
  - /zeroing@_global_

_target_: torchznn.QuadraticProgram
H:
  - [2 + sin(t)/2, cos(t)/2, 0]
  - [cos(t)/2, 2, 0]
  - [0, 0, 1]
p: [3*sin(t), 3*cos(t), 0]
A:
  - [1, 1, 1]
b: [sin(t)/2]
C:
  - [1, 0, 0]
  - [-1, 0, 0]
  - [0, 1, 0]
  - [0, -1, 0]
d: [1, 1, 1, 1]
