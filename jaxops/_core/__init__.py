"""What every op is built on: declaration, transformation rules, options and checks."""
