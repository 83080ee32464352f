"""One module for each model family, with the settings that it takes, its `config.json` and its tensor table.

`family.py` says what a family consists of, `registry.py` finds them, and `detection.py` chooses one.
"""
