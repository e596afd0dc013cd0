"""Files -> documents -> tokens -> rows -> batches. Only `dealer` knows Ray."""
