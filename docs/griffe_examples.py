"""A Griffe extension for the API reference."""

import re

import griffe


class Examples(griffe.Extension):
    """Show an `Example:` section as a Python session. Griffe does that only for `Examples:`."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
