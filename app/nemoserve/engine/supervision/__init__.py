"""Notices when an engine dies or hangs (the watchdog), and cleans up after a process that was killed (the janitor)."""
