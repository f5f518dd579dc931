"""`python -m sba_core`, which is the form that `accelerate launch -m` takes."""

from .cli.main import main

main()
