"""TOML or flags to frozen, validated variants."""
