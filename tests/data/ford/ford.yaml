map: {width: 40, height: 30}
turns: 70
flag: {x: 36, y: 15, radius: 2}
success: any_at_flag
terrain:
  image: map.png
  legend:
    open: {colour: "#ffffff"}
    wood: {colour: "#228b22", going: 0.7, cover: 0.5, concealment: 0.3}
    wall: {colour: "#000000", wall: true}
    marsh: {colour: "#4682b4", going: 0.4}
squads:
  raiders: {team: blue, count: 5, start: {x: 3, y: 15, spread: 2}, sensor_range: 9, fire_range: 4, kill_probability: 0.05, enemy_weight: -1}
  pickets: {team: red, count: 4, start: {x: 25, y: 17, spread: 2}, goal: start, sensor_range: 8, fire_range: 5, kill_probability: 0.15}
  patrol: {team: red, count: 2, start: {x: 30, y: 8, spread: 2}, goal: start, enemy_weight: 1, sensor_range: 8, fire_range: 4, kill_probability: 0.1}
