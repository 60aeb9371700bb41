algo: ppo
steps: 256
episodes: null
until: null
agents: 4
seed: 0
seeds: 1
game: {}
workers: null
game_timeout: 120.0
device: auto
reward_on_terminal: null
reward_on_limit: null
reward_scale: 1.0
shaping: []
vary:
  gravity:
  - value: 5.0
    until: {progress: 0.2}
  - uniform: [8.0, 10.0]
    until: {reward: 400.0, episodes: 20}
  - {value: 12.0}
self_play: null
evaluations: 2
evaluate_every_episodes: null
evaluation_episodes: 2
final_episodes: 4
evaluation_limit: null
hidden: [4]
activation: tanh
initializer: orthogonal
action_reach: 1.0
normalize_observations: true
image_encoder: auto
attention: 64
goal_conditioning: hyper
memory: null
read_as: {}
encoder: null
discount: 0.99
schedule: linear
gradient_limit: 0.5
curiosity: null
rnd: null
gail: null
cloning: null
normalize_returns: true
rollout: 16
minibatch: 32
epochs: 2
sequence: 32
shared_critic: false
learning_rate: 0.001
gae_lambda: 0.95
horizon: null
clip: 0.2
clip_schedule: constant
final_clip: 0.0
entropy: 0.005
entropy_schedule: constant
final_entropy: 0.0
per_action: false
