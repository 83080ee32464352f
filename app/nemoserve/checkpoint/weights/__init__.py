"""Read a checkpoint's weights without torch, with one module for each format that Megatron saves in.

Each format's reader returns an `Inventory` of lazy tensors, whose bytes are read only when they are needed.
"""
