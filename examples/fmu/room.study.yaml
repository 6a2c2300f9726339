# First build Room.fmu with OpenModelica: omc build.mos
simulator:
  command: [
    turnlink, fmu, Room.fmu,
    --step, 900,
    --stop, 86400,
    --series, weather.csv,
    --cost, "(0.3 * heating + occupied * (0.2 * (temperature - 21) ** 2 + max(co2 - 1000, 0) / 200)) / 3600",
  ]
objective: {outcome: total_cost, direction: minimise}
factors:
  start_time: {low: 0, high: 259200}
  people: {low: 1, high: 6}
budget: 300
test_episodes: 100
learners:
  adaptive: {}
