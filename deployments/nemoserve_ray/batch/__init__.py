"""Runs a batch on Ray Data. The files that it reads and writes are in `nemoserve.batch`."""
