"""Small made-up data for `raymill demo`, and each recipe's config for it."""
