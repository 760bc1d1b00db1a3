extends: form-start.yaml
advantage_estimator: maxrl
