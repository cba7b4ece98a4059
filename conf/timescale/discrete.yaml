# @package network
# The multiples of 0.1, with the delays of the paper's first example.
timescale: 0.1
leakage_delay: 0.7
delay: 0.9 * abs(cos(t))
max_delay: 0.9
