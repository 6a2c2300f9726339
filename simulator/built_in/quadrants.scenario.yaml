# The flag is in the center, and each team has squads in two of the quadrants around it.
map: {width: 64, height: 64}
turns: 150
flag: {x: 32, y: 32, radius: 3}
success: destroy_enemy
squads:
  main: &blue
    team: blue
    count: 8
    start: {x: 8, y: 8, spread: 4}
    sensor_range: 14
    fire_range: 6
    kill_probability: 0.1
    enemy_weight: 1
  support:
    <<: *blue
    count: 4
    start: {x: 20, y: 54, spread: 4}
  north: &red
    team: red
    count: 6
    start: {x: 37, y: 38, spread: 6}
    goal: start
    sensor_range: 10
    fire_range: 6
    kill_probability: 0.1
    enemy_weight: 1
    flag_weight: 0.3
    r: 0.5
    tau: 0.05
  south:
    <<: *red
    start: {x: 37, y: 26, spread: 6}
