"""What the observers of all frameworks share. Nothing here imports one."""
