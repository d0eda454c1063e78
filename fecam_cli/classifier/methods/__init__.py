"""The methods. Each module has a `Method` as `METHOD`, and is named in `settings.METHODS`."""
