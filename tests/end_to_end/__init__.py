"""Tests that start a real Ray cluster. Each module starts its own, and ends it before the next module begins."""
