"""Rewrites the tables of docs/config.md from the schema."""

from pathlib import Path

from raymill import recipes
from raymill.config.reference import tables

page = Path(__file__).parents[1] / "docs/config.md"
schemas = {name: recipes.find(name).schema for name in recipes.BUILT_IN}
page.write_text(page.read_text().partition("## ")[0] + tables(schemas))
