# A network with hidden states, for data=file.
_target_: torchznn.learning.StateSpace
_partial_: true
# null leaves the choice to tz.fit, which makes it on held-out rows.
states: null
hidden: null  # neurons; 0 is a linear model
feedthrough: null
delay: null  # dead time, in samples
limits: null  # [low,high]
