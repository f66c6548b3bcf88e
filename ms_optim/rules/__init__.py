"""Mathematics that optimizers share: moments, decay, modifiers and linear algebra."""
