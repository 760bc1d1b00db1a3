# As many samples, on a quarter of the puzzles.
extends: rarity.yaml
num_generations: 128
replay_coef: 2
replay_prompts: 16
learning_rate: 2e-4
