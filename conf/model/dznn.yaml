# Reaches the minimum-norm solution of AYC = B from any start.
_target_: torchznn.DZNN
gain: 10.0  # a number, a list of them, or a formula in t
integral_gain: 0.0
double_integral_gain: 0.0
noise: null  # a number, a formula, or nested lists of them
