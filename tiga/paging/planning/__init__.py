"""From sizes to a `PassPlan`. Nothing here reads data, allocates, or looks at the current scope.

`workload` is what goes in, `plan` is what comes out, and `planner` is the way between them.
"""
