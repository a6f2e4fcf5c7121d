"""Dockerfiles, read as BuildKit reads them. Nothing here does any I/O.

`syntax` splits the text into instructions, `stages` groups and checks them, and `evaluation` turns each into
the `actions` that a node performs in a sandbox.

No library fits. Python's parsers know neither here-documents nor flags, and the binding of BuildKit's own
parser hides the escape character and which here-documents expand variables.
"""

# The step that a build fails at if it needs more of its context than it was sent.
CONTEXT_STEP = "context"
