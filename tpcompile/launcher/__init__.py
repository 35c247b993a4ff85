"""`tpcompile run`: a script that never names us, on a mesh. Nothing here patches anything until it runs one."""
