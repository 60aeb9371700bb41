"""Learning curves, HTML reports, videos and the playback window."""
