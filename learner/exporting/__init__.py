"""Export of policies as source code: `ir` translates a policy to an IR, and `languages` generates code from it."""
