"""Makes a shard act as the whole parameter would, when a script fills it, views it or swaps its `.data`."""
