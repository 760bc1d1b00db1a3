extends: modebench-countdown
advantage_estimator: maxrl
