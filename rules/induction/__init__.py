"""Rule induction for `distil`: rule lists over standardized inputs, fitted to turns and tuned on episode scores."""
