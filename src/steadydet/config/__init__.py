"""The typed Config, and how files and options become one."""
