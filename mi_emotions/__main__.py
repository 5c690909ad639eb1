"""`python -m mi_emotions`, which is what `torchrun -m` and `accelerate launch -m` start."""

from mi_emotions.cli import main

main()
