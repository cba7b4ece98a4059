# A nonlinear error function: the square root of S; use model=znn or gnn.
defaults:
  - /zeroing@_global_

_target_: torchznn.experiments.tasks.zeroing.square_root
S:
  - [5 + sin(t), cos(t), 0]
  - [cos(t), 4 + cos(2*t), 1]
  - [0, 1, 3 + sin(t)]
