"""Running MCsquare, the Monte Carlo engine that OpenTPS ships."""
