# The inverse of a moving matrix; use model=znn or gnn.
defaults:
  - /zeroing@_global_

_target_: torchznn.Inverse
A:
  - [3 + cos(t), sin(t)]
  - [-sin(t), 3 + cos(t)]
