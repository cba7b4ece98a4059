# The pseudoinverse of a moving 3 x 2 matrix; use model=znn, gnn, nnn or imrnn.
defaults:
  - /zeroing@_global_

_target_: torchznn.Pseudoinverse
A:
  - [2 + sin(t), cos(t)]
  - [-cos(t), 1 + sin(t)/2]
  - [1, cos(2*t)]
