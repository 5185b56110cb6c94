"""One simulator for many providers. Each file here holds a provider's exchanges: its requests, and their replies."""
