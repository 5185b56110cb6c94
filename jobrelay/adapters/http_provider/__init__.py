"""The adapter for `kind = "http"`, a provider whose calls are described in the settings."""
