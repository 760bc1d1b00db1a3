extends: modebench-graph
advantage_estimator: maxrl
