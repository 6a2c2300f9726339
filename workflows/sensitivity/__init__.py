"""Global sensitivity analysis from simulated episodes: Sobol indices and scenario discovery."""
