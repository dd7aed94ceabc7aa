"""Split a backward's gradients by loss term and by use, beside the user's own backward and without touching it."""
