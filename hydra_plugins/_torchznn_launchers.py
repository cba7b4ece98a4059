"""Hydra takes a launcher only from this namespace. The underscore keeps other Hydra programs from importing these."""

from torchznn.experiments.sweeps import launchers


class LocalLauncher(launchers.Local):
    pass


class SlurmLauncher(launchers.Slurm):
    pass
