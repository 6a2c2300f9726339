# A scenario suited to the team view, whose inputs are agent counts per quadrant around the flag.
scenario: quadrants
factors:
  squads.support.start.x: {low: 6, high: 58}
  squads.north.start.x: {low: 24, high: 40}
  squads.south.start.x: {low: 24, high: 40}
learners:
  report: {method: pareto-de, view: team}
  team-strategy: {view: team}
  adaptive: {}
