"""What people are shown: descriptions, plots and sheets."""
