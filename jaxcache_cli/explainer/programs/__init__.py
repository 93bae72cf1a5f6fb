"""Compares two recorded programs: how they are called, their operations and their constants."""
