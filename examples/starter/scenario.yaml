# Run with:  turnlink simulate scenario.yaml --episodes 10

map: {width: 64, height: 64}      # in cells; coordinates start at 0
turns: 200                        # maximum episode length
flag: {x: 56, y: 56, radius: 3}
success: destroy_enemy            # or any_at_flag, all_at_flag, exchange_ratio

squads:
  movers:
    team: blue                    # the learner sets the parameters of blue squads
    count: 12
    start: {x: 8, y: 8, spread: 6}
    goal: flag
    sensor_range: 14
    fire_range: 6
    kill_probability: 0.1
    enemy_weight: 1               # a positive weight attracts
    flag_weight: 1
    r: 1                          # r, alpha and tau define the `untuned` baseline
    alpha: 1
    tau: 0.01
  guards:
    team: red
    count: 12
    start: {x: 34, y: 34, spread: 12}
    goal: start                   # stay near the start position
    sensor_range: 10
    fire_range: 6
    kill_probability: 0.1
    enemy_weight: 1
    flag_weight: 0.3
    r: 0.5
    alpha: 1
    tau: 0.05
