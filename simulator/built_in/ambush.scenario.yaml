# A patrol follows its waypoints past an ambush. It retreats when shot at, and the ambushers speed up on contact.
map: {width: 64, height: 64}
turns: 130
flag: {x: 58, y: 56, radius: 4}
success: all_at_flag
awareness_turns: 15
squads:
  patrol:
    team: blue
    count: 12
    start: {x: 6, y: 6, spread: 4}
    waypoints: [{x: 30, y: 14, radius: 4}, {x: 40, y: 40, radius: 4}]
    sensor_range: 10
    fire_range: 7
    kill_probability: 0.12
    hits_to_kill: 2
    r: 0.5
    tau: 0.03
    enemy_weight: -0.2
    friend_weight: 0.2
    cluster: 5
    advance: 1
    triggers:
      shot_at: {turns: 3, enemy_weight: -2}
  ambushers:
    team: red
    count: 9
    start: {x: 44, y: 24, spread: 4}
    goal: start
    sensor_range: 12
    fire_range: 5
    kill_probability: 0.15
    shots_per_turn: 2
    r: 0.5
    tau: 0.05
    enemy_weight: 1
    flag_weight: 0.2
    awareness_weight: 1
    combat: -6
    triggers:
      contact: {turns: 4, move_range: 2}
