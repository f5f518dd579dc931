"""The fast path: looks packed into banks, mixed once a call, and added to outputs in place."""
