"""Clients that couple Gymnasium and PettingZoo environments and FMUs. They need libraries that the core does not."""
