"""Every private name of another library that the integrations use. When an upgrade renames one, mend it here."""
