extends: modebench-graph
advantage_estimator: grpo
objective: maxent_listwise
loss_type: dapo
scale_rewards: group
maxent_q_temperature: 0.42
maxent_length_normalize_policy: true
maxent_use_clip_objective: true
