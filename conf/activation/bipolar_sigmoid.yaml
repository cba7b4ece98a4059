# A bounded effort.
_target_: torchznn.activations.BipolarSigmoid
xi: 4.0
