"""Other systems' op schemas as specs. No framework is imported here."""
