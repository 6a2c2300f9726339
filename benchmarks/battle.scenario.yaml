# Two armies that advance and fight, as in magent2's battle: agents sense 6 cells and attack adjacent enemies.
# benchmarks/simulator.py scales the map and the armies.
map: {width: 45, height: 45}
turns: 150
flag: {x: 22, y: 22, radius: 3}
success: destroy_enemy
squads:
  blue: &army
    team: blue
    count: 81
    start: {x: 17, y: 22, spread: 9}
    sensor_range: 6
    fire_range: 1.5
    kill_probability: 0.05
    enemy_weight: 1
    flag_weight: 0.3
    r: 0.5
    tau: 0.1
  red:
    <<: *army
    team: red
    start: {x: 27, y: 22, spread: 9}
