"""One model of a rank's memory, which `diff`, `suggest` and the memory budget all read."""
