"""The files of a batch: its input lines, its output records, and the progress that lets a stopped batch go on."""
