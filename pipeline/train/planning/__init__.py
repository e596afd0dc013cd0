"""`headrace plan`: what a run will need, worked out before it starts."""
