"""The other libraries that steadydet is compared with, each used as its users do."""
