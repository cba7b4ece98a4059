# Exponential decay.
_target_: torchznn.activations.Linear
