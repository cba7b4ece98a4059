# NARMAX: the network gives the next output.
_target_: torchznn.learning.NARMAX
_partial_: true
# null leaves the choice to tz.fit, which makes it from the data.
hidden: null  # neurons, or a list with a number for each layer
lags: null
input_lags: null
feedthrough: null
delay: null  # dead time, in samples
network: mlp  # or rbf
skip: true
angles: null  # the numbers of the inputs that are angles
limits: null  # [low,high]
