"""Tests of what the top-level `cluster` folder holds for building the container image."""
