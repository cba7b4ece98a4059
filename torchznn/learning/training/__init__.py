"""How a model is fitted: objectives, optimisers and the course of a fit."""
