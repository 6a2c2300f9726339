# mpe2's Simple Spread: three agents must cover three landmarks.
simulator:
  command: [
    turnlink, pettingzoo, mpe2.simple_spread_v4,
    --set, continuous_actions=true,
    --about, "Three agents move on a plane to cover three landmarks. Each step costs the distance from every landmark
      to its nearest agent, and a penalty for each collision.",
    --meaning, "observation_0=the agent's velocity along x",
    --meaning, "observation_1=the agent's velocity along y",
    --meaning, "observation_2=the agent's position along x",
    --meaning, "observation_3=the agent's position along y",
    --meaning, "observation_4=the offset along x from the agent to landmark 1",
    --meaning, "observation_5=the offset along y from the agent to landmark 1",
    --meaning, "observation_6=the offset along x from the agent to landmark 2",
    --meaning, "observation_7=the offset along y from the agent to landmark 2",
    --meaning, "observation_8=the offset along x from the agent to landmark 3",
    --meaning, "observation_9=the offset along y from the agent to landmark 3",
    --meaning, "observation_10=the offset along x from the agent to the first other agent",
    --meaning, "observation_11=the offset along y from the agent to the first other agent",
    --meaning, "observation_12=the offset along x from the agent to the second other agent",
    --meaning, "observation_13=the offset along y from the agent to the second other agent",
    --meaning, "observation_14=a message from another agent, which is always 0",
    --meaning, "observation_15=a message from another agent, which is always 0",
    --meaning, "observation_16=a message from another agent, which is always 0",
    --meaning, "observation_17=a message from another agent, which is always 0",
    --meaning, "action_0=has no effect",
    --meaning, "action_1=the force to the left",
    --meaning, "action_2=the force to the right",
    --meaning, "action_3=the force downwards",
    --meaning, "action_4=the force upwards",
  ]
budget: 2000
test_episodes: 200
learners:
  adaptive: {}
