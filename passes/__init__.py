"""The compiler: FX graph in, FX graph out. It needs no process group and no device. `pipeline` lists the passes."""
