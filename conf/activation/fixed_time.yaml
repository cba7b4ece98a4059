# Settles within one bound from any start.
_target_: torchznn.activations.FixedTime
a: 1.0
b: 1.0
p: 0.5
q: 2.0
