"""All that depends on the release of torch: its private names, and the patches that isoshard makes."""
