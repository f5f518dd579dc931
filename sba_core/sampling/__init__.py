"""The fast path: adapters packed into banks, mixed once per call and added to outputs in place."""
