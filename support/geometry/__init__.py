"""Polygons, masks, affine transforms and the optimized decoders, in numpy."""
