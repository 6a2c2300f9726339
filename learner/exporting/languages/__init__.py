"""Code generators that translate the IR, one module for each target language."""
