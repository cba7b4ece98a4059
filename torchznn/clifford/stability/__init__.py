"""Proving that two networks synchronise."""
