"""Never loads."""

raise RuntimeError("planned load failure")
