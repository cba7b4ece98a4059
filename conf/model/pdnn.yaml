# The primal-dual network; use problem=quadratic.
_target_: torchznn.PDNN
gain: 1000.0  # a number, a list of them, or a formula in t
integral_gain: 0.0
double_integral_gain: 0.0
noise: null  # a number, a formula, or nested lists of them
