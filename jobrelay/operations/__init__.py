"""Operators' tools, which run beside the live path: replay, recover, audit, backfill and doctor."""
