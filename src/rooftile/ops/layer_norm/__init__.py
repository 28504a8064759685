"""Layer norms and the gated RMS norm. They share their tiling with the RMS norms of `ops/norm`."""
