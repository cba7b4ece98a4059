"""The command line: Hydra entry points, the papers' examples, run folders and TensorBoard."""
