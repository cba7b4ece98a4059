# Zeroes a regularised Newton step of AYC = B.
_target_: torchznn.NZNNV3
regularization: 0.1
gain: 10.0  # a number, a list of them, or a formula in t
integral_gain: 0.0
double_integral_gain: 0.0
noise: null  # a number, a formula, or nested lists of them
