# Settles within a bound set by three weights.
_target_: torchznn.activations.Tunable
r: 0.5
k1: 1.0
k2: 1.0
k3: 1.0
