extends: countdown-steps
beta: 0
