"""The checks that `nemoserve check` runs on a serve config, one module for each subject.

A check raises nothing for what it finds. It reports that to a `Findings`, so that one run shows every mistake.
"""
