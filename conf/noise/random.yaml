# Seeded Gaussian noise on every entry of the error.
_target_: torchznn.RandomNoise
std: 0.1
bandwidth: 5.0
mean: 0.0
seed: ${seed}
