"""Layer norms and the gated RMS norm. They go over their rows as the other norms do."""
