"""Sphinx settings for `make docs`. The source folder is the project's root."""

project = "aadl_dist"
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst", "examples/README.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_mock_imports = ["lightning", "transformers"]
napoleon_use_ivar = True
default_role = "literal"
