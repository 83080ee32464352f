"""The settings that several families share, in one small record for each part of a model, and how they are read.

A setting that only one family has is not here, but in that family's module.
"""
