# Collapses large errors at once.
_target_: torchznn.activations.HyperbolicSine
xi: 1.0
