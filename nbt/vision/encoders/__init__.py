"""Frozen image encoders behind one interface. Region, grid and global features all come from one of them."""
