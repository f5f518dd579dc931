"""LoRAs to adapters, and back."""
