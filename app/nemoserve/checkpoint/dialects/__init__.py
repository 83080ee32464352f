"""One module for each training stack whose checkpoints can be read, such as NeMo 2.

Each stack writes its training config in a dialect of its own. Its module says how that config is recognised, and which
of its keys means which setting.
"""
