"""`raymill prepare`: each module here is a recipe, whose `command` is its subcommand."""
