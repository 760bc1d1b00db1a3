model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: data/level1/graph_coloring
eval_dataset_split: eval
reward_funcs: [modebench]
assistant_prefill: '\boxed{'
generation_kwargs: {stop_strings: ["}"]}
max_completion_length: 4

objective: grpo
loss_type: dr_grpo
scale_rewards: none
advantage_estimator: rarity

num_generations: 64
per_device_train_batch_size: 256
gradient_accumulation_steps: 1

max_steps: 400
learning_rate: 1e-4
lr_scheduler_type: linear
warmup_steps: 10
activation_checkpointing: false
save_strategy: no

num_generations_eval: 32
per_device_eval_batch_size: 256
