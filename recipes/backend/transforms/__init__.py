"""Transforms: each changes the blocks of a tower, in any model. `RecipeModel.configure_model` applies them."""
