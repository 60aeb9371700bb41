"""ML-Agents demonstrations: the `.demo` format, datasets loaded from it, and a recorder."""
