# ModeBench's Graph on two CPU cores. Give the data's folder as --dataset_name: see docs/tasks.md.
# First teach its start, SmolLM2-135M-Instruct, the form of an answer: make runs/graph-form DATA=FOLDER
model_name_or_path: runs/graph-form
dataset_name: data/level1/graph_coloring
eval_dataset_split: eval
reward_funcs: [modebench]
# The paper has no prefill. With one, so small a model answers at once.
assistant_prefill: '\boxed{'
generation_kwargs: {stop_strings: ["}"]}
max_completion_length: 4

objective: grpo
loss_type: dr_grpo
scale_rewards: none
advantage_estimator: rarity

# A step is 4 prompts with 64 completions each. Equal completions are computed once, so a large group costs little.
num_generations: 64
per_device_train_batch_size: 256
gradient_accumulation_steps: 1

max_steps: 200
learning_rate: 1e-4
lr_scheduler_type: linear
warmup_steps: 10
activation_checkpointing: false
save_strategy: no

num_generations_eval: 32
per_device_eval_batch_size: 256
