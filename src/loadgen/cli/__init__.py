"""Commands, the flags that build a Plan, and exit codes."""
