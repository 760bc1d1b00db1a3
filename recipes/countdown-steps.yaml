model_name_or_path: runs/countdown-steps-start
dataset_name: task:countdown_steps
max_train_samples: 8000
max_completion_length: 12

objective: grpo
loss_type: dr_grpo
scale_rewards: none
advantage_estimator: rarity

num_generations: 32
per_device_train_batch_size: 512
gradient_accumulation_steps: 1

max_steps: 500
learning_rate: 3e-4
lr_scheduler_type: linear
warmup_steps: 10
bf16: false
activation_checkpointing: false
save_strategy: no

max_eval_samples: 128
num_generations_eval: 64
per_device_eval_batch_size: 1024
