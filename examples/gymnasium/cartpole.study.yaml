# Gymnasium's CartPole. The score is the episode return, which is at most 500.
simulator:
  command: [
    turnlink, gymnasium, CartPole-v1,
    --about, "A pole is hinged on a cart. A policy pushes the cart left or right, and earns 1 for each step until the
      pole tilts by over 12 degrees or the cart leaves the track.",
    --meaning, "observation_0={meaning: the cart's position to the right of the centre, unit: m}",
    --meaning, "observation_1={meaning: the cart's velocity to the right, unit: m/s}",
    --meaning, "observation_2={meaning: the pole's tilt to the right, unit: rad}",
    --meaning, "observation_3={meaning: the pole's angular velocity to the right, unit: rad/s}",
    --meaning, "action=the direction in which the cart is pushed",
    --labels, "action=[left, right]",
  ]
budget: 150
test_episodes: 30
learners:
  adaptive: {}
