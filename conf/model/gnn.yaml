# The gradient network for any problem.
_target_: torchznn.GNN
gain: 10.0  # a number, a list of them, or a formula in t
integral_gain: 0.0
double_integral_gain: 0.0
noise: null  # a number, a formula, or nested lists of them
inside: false  # true puts the activation inside, as in x' = -gain A' F(Ax - b)
