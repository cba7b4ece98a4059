# Never slower than linear.
_target_: torchznn.activations.PowerSigmoid
p: 3
xi: 4.0
