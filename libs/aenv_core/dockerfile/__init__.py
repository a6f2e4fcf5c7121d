"""Dockerfiles, read as BuildKit reads them. Nothing here does any I/O.

`syntax` splits the text into instructions, `stages` groups and checks them, and `evaluation` turns each into
the `actions` that a node performs in a sandbox.

No library fits:
- `e2b-dockerfile-utils` 0.1, a port of BuildKit's parser, comes closest. It refuses a here-document after
  ONBUILD, and a pattern of a few dozen characters takes its regular expressions exponential time, which in
  a service stops every other request.
- `dockerfile` 3.4 binds BuildKit's own parser, but hides the escape character and expands no variables.
- `dockerfile-parse` 2.0 knows neither here-documents nor flags.
- The tree-sitter grammar is made for highlighting: it ignores `# escape`, and expands no variables.
"""

# The step that a build fails at if it needs more of its context than it was sent.
CONTEXT_STEP = "context"
