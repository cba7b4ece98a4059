# One process. These are arguments of lightning.Trainer; add others as +trainer.key=value.
_target_: lightning.Trainer
accelerator: auto  # follows device
devices: 1
num_nodes: 1
strategy: auto
max_epochs: -1  # the fit stops by itself
max_time: null  # as "00:01:30:00", days to seconds
