# Settles in finite time, and fast from far away.
_target_: torchznn.activations.SignBiPower
r: 0.5
