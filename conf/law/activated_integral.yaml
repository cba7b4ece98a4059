# Removes constant noise; takes activation= for both of its activations.
_target_: torchznn.laws.ActivatedIntegral
gain: ${model.gain}
integral_gain: 10.0
