"""The keys of a training config that the conversion does not read, and what is known of each.

There is one module for Megatron Core, whose keys every stack may record, and one for each stack's own keys.
"""
