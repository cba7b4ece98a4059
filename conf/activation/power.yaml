# Fast for large errors, algebraic near zero.
_target_: torchznn.activations.Power
p: 3
