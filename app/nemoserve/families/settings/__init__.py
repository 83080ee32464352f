"""The settings that several families share, in one small record for each part of a model, and how they are read.

A setting that only one family has is in that family's module, and one that a few have is in `kin`.
"""
