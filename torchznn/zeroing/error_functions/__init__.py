"""The errors that networks drive to zero, each with the state that it steers."""
