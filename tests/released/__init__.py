"""What users stored with an earlier release must open, whole and unchanged, in every later one."""
