# Two processes that share the windows of each step.
defaults:
  - default

devices: 2
strategy: ddp
