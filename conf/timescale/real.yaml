# @package network
# Continuous time, with the delays of the paper's second example.
timescale: real
leakage_delay: 0.6
delay: 0.8 * abs(sin(t))
max_delay: 0.8
