"""An adapter for Acme, an invented provider, and its simulator."""
