# Hunters with a short sensor range must find the raiders. Two unarmed long-range spotters report them over a link.
map: {width: 64, height: 64}
turns: 90
flag: {x: 32, y: 32, radius: 3}
success: destroy_enemy
squads:
  hunters:
    team: blue
    count: 10
    start: {x: 8, y: 32, spread: 4}
    sensor_range: 6
    fire_range: 5
    kill_probability: 0.12
    enemy_weight: 1
    flag_weight: 0.3
    r: 0.5
    tau: 0.05
    message_turns: 8
  spotters:
    team: blue
    controlled: false
    count: 2
    start: {x: 36, y: 32, spread: 2}
    goal: start
    sensor_range: 30
    fire_range: 0
    kill_probability: 0
    links:
      hunters: {range: 30, delay: 2, loss: 0.2}
  raiders:
    team: red
    count: 6
    start: {x: 56, y: 56, spread: 4}
    goal: start
    waypoints: [{x: 54, y: 10}, {x: 20, y: 8}, {x: 54, y: 10}]
    sensor_range: 6
    fire_range: 5
    kill_probability: 0.08
    move_range: 0.7
    r: 0.5
    tau: 0.05
