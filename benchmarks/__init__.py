"""Each benchmark prints Headrace beside its peer, from one run."""
