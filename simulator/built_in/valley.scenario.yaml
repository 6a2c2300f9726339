# Three squads per team on a large map, with woods, a marsh and a ridge that has two passes.
map: {width: 200, height: 200}
terrain:
  image: valley.png
  legend:
    open: {colour: "#efe9d5"}
    wood: {colour: "#7fa66a", going: 0.7, cover: 0.4, concealment: 0.5}
    marsh: {colour: "#a9cbd1", going: 0.4}
    ridge: {colour: "#6b6258", wall: true}
turns: 330
flag: {x: 175, y: 100, radius: 6}
success: any_at_flag
awareness_turns: 25
squads:
  north: &infantry
    team: blue
    count: 20
    start: {x: 15, y: 140, spread: 6}
    waypoints: [{x: 88, y: 150, radius: 4}, {x: 112, y: 150, radius: 4}]
    sensor_range: 14
    fire_range: 8
    kill_probability: 0.12
    hits_to_kill: 2
    r: 0.3
    tau: 0.1
    enemy_weight: 0.5
    friend_weight: 0.1
    cluster: 6
    awareness_weight: 0.2
    triggers:
      injured: {turns: 2, enemy_weight: -1}
  south:
    <<: *infantry
    start: {x: 15, y: 60, spread: 6}
    waypoints: [{x: 88, y: 50, radius: 4}, {x: 112, y: 50, radius: 4}]
  scouts:
    <<: *infantry
    count: 6
    start: {x: 25, y: 120, spread: 4}
    sensor_range: 22
    move_range: 1.5
    hits_to_kill: 1
    enemy_weight: -0.6
    awareness_weight: 0
    triggers: {}
  north_pass: &guards
    team: red
    count: 13
    start: {x: 122, y: 150, spread: 8}
    goal: start
    sensor_range: 14
    fire_range: 8
    kill_probability: 0.12
    hits_to_kill: 2
    r: 0.5
    tau: 0.05
    enemy_weight: 0.4
    flag_weight: 0.5
    combat: -4
  south_pass:
    <<: *guards
    start: {x: 122, y: 50, spread: 8}
  reserve:
    <<: *guards
    count: 16
    start: {x: 170, y: 100, spread: 6}
    goal: flag
    shots_per_turn: 2
    enemy_weight: 1
    awareness_weight: 0.15
    combat: -20
