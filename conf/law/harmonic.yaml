# Removes sines of known angular frequencies.
_target_: torchznn.laws.Harmonic
gain: ${model.gain}
frequencies: [2.0]
weights: null
