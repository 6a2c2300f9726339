"""Black-box optimization and policy selection from episode scores, shared by the training methods."""
