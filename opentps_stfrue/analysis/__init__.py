"""Analysis of doses and anatomy: dose-volume histograms, gamma tests, beam paths and clinical goals."""
