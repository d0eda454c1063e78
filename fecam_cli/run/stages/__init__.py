"""The four stages. Each is a module with two functions, and imports no other stage.

`state(context)` says what state the stage's output is in, and `build(context)` makes it. A stage
that lacks an input names the stage that makes it, in a `MissingInputError`.
"""
