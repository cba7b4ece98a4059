# AX + XA' = Q; use model=znn or gnn.
defaults:
  - /zeroing@_global_

_target_: torchznn.Lyapunov
A:
  - [-2 - cos(t), sin(2*t)]
  - [1, -3 + sin(t)]
Q:
  - [-1, 0]
  - [0, -1]
