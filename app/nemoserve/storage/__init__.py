"""Where bytes live: the local disk, buckets and the Hugging Face Hub, and the archives that are kept in them.

Any of these is read by byte range, as a `Blob`. Publishing a folder whole or not at all belongs here too.
"""
