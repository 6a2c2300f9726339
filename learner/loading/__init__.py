"""Loading and saving of policies and user-supplied controllers."""
