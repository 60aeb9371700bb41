"""The neural networks: observation encoders, the torso, the policy and its action distribution."""
