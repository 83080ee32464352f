"""`nemoserve selftest`: serve a small generated model on the user's hardware, and check its answers."""
