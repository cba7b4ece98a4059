# Settles in finite time.
_target_: torchznn.activations.SignPower
r: 0.5
