"""Starting a gate, and studying one."""
