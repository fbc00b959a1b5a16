"""Sphinx configuration of the manual and the API reference."""

project = "dasklrr"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the types and shapes
napoleon_use_ivar = True
default_role = "literal"
