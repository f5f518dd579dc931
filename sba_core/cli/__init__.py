"""The `sba` command."""
