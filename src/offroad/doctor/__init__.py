"""What works on this machine, and what blocks a project."""
