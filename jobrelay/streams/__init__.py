"""The live path of events: receiver, processor and publisher."""
