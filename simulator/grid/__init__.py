"""The grid world: two teams of agents that choose moves by weighted distances to enemies, friends and a goal."""
