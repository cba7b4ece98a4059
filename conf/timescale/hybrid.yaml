# @package network
# In each unit of time, an interval and then four steps of 0.1.
timescale:
  intervals: [[0.0, 0.6], 0.7, 0.8, 0.9]
  period: 1.0
leakage_delay: 0.6
delay: 0.8 * abs(sin(t))
max_delay: 0.8
