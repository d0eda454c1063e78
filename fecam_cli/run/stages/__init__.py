"""The four stages. Each is a module that imports no other stage.

Its `state` says what state the stage's output is in, and its `build` makes the output. A stage
that lacks an input names the stage that makes it, in a `MissingInputError`.
"""
