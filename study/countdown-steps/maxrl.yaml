# Its advantages are about 32 times those of rarity, and so is its beta.
extends: rarity.yaml
advantage_estimator: maxrl
beta: 0.6
