# An inverse without inverting; use problem=inverse.
_target_: torchznn.GetzMarsden
gain: 10.0  # a number, a list of them, or a formula in t
integral_gain: 0.0
double_integral_gain: 0.0
noise: null  # a number, a formula, or nested lists of them
