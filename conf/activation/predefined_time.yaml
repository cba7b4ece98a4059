# Settles before 1 / gain.
_target_: torchznn.activations.PredefinedTime
p: 0.5
