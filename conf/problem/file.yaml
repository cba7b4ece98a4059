# Your own AYC = B: formulas in .yaml, or samples t, A, B, C in .npz or .mat.
defaults:
  - /zeroing@_global_

_target_: torchznn.MatrixEquation.read
path: ???
