# Reaches zero at a given time from any start.
_target_: torchznn.laws.PrescribedTime
gain: ${model.gain}  # from that time on
time: 1.0
power: 2.0
