"""Joints, poses and kinematics."""
